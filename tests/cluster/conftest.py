from server.conftest import completions_are_still_served  # noqa: F401
