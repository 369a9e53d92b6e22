"""Chats: from a conversation to a prompt, and from the reply's tokens to reasoning, text and tool calls."""
