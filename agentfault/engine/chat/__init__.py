"""Chat formats: from messages to a prompt's tokens, and from a reply's tokens to its text and calls."""

from agentfault.engine.chat.format import ChatFormat, ParsedReply

__all__ = ["ChatFormat", "ParsedReply"]
