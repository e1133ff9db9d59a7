"""What the notebooks show: results in, a DataFrame or a plotly figure out. Needs neither torch nor Inspect.

A module that defines `exhibits() -> dict[str, DataFrame | Figure]`, made from the recorded data, has each of them
written by `agentfault figures` under its key.
"""
