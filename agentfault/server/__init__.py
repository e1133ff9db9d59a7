"""An OpenAI-compatible endpoint that applies faults to any agent's requests."""
