"""Measures speed, acceptance and memory."""
