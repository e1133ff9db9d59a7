"""An endpoint with OpenAI's and Anthropic's APIs, which applies faults to any agent's requests."""
