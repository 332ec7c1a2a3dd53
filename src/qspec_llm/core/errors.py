"""Errors whose message is meant for the user."""


class QSpecError(Exception):
    """A failure that the message explains in full, with no need for a traceback."""


class InputError(QSpecError, ValueError):
    """An option, prompt or request that cannot be used."""


class ModelError(QSpecError, ValueError):
    """A model that is missing, damaged or not supported."""
