"""Which key a server gets. OpenAI's own settings go only to OpenAI, or to the server in `OPENAI_BASE_URL`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

OPENAI_KEY = "OPENAI_API_KEY"
OWN_KEY = "PREFPAD_API_KEY"


def key_variable(url: str) -> str:
    """The environment variable that holds the key for this server.

    >>> key_variable("https://api.openai.com/v1"), key_variable("http://api.openai.com/v1")
    ('OPENAI_API_KEY', 'PREFPAD_API_KEY')
    """
    trusted = ("https://api.openai.com", os.environ.get("OPENAI_BASE_URL", ""))
    return OPENAI_KEY if _origin(url) in map(_origin, trusted) else OWN_KEY


@contextmanager
def without_openai_settings() -> Iterator[None]:
    """A client reads the organisation, the project and further headers from the environment as it is built."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url.strip())
    return parts.scheme, parts.netloc.lower()
