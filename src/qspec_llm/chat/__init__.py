"""A conversation: messages and tools to a prompt, and a reply to its parts. No HTTP."""
