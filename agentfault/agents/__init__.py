"""Runs agents: the Inspect provider and the thread that owns every eval."""
