"""Tokens, streamed text and grammars."""
