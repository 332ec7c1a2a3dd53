"""Frozen values that every other package shares: errors, options, results, rows and ops."""
