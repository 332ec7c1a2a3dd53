"""The Python interface: `LLM`, and loading a model by name."""
