"""The workloads, each an Inspect task."""
