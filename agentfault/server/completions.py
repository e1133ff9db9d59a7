from agentfault.server.exchange import parsed

__all__ = ["parsed"]
