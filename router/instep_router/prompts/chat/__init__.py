"""Chats to tokens, and tokens to streamed text."""
