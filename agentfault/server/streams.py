from agentfault.server.apis.chat import DONE, chunk, events

__all__ = ["DONE", "chunk", "events"]
