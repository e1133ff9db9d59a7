"""AgentDojo, from inspect_evals."""
