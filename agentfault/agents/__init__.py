"""`run_agent()`: one loop on Inspect, over a local or a hosted model.

A run goes from `run` through `jobs`, `episode`, `provider` and `agent` to `local_model`, which calls `Engine.submit`.
"""
