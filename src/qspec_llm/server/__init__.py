"""The HTTP server. The routes reach an engine only through `host.Host`."""
