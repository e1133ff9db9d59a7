"""The `agentfault` command."""
