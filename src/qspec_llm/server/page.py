"""The page at /, put together from its files so that one request fetches all of it."""

import base64
import hashlib
import re
from importlib import resources

POLICY = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"


def load_page() -> tuple[str, dict[str, str]]:
    """The page, and headers that let it run its own script and reach only this server."""
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    policy = POLICY
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return page, {"Content-Security-Policy": policy}
