"""Turns an unquantized model into a checkpoint."""
