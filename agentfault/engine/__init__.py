"""Runs a transformers model so that every path gives the same numbers. Knows nothing of Inspect."""
