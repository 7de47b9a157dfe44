"""What every command that calls a server needs: its URL and key checked, and its errors put in one line."""

import re

import httpx

from outrider_services.tools.errors import CommandError


def api_root(text: str) -> str:
    """Returns the URL that ends in /v1, from a server's address or from the URL of one of its routes."""
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise CommandError(f"a server's URL is invalid: {error}") from None
    if url.userinfo or url.query or url.fragment:
        raise CommandError("a server's URL may not hold a password or a query; give a key with --api-key or key=")
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise CommandError(f"{text!r} is not a URL such as http://127.0.0.1:8000")
    root = re.sub(r"/v1(/chat/completions|/completions|/models)?$", "", str(url).rstrip("/"))
    return f"{root}/v1"


def checked_key(key: str | None) -> str | None:
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise CommandError("an API key may hold only printable ASCII")
    return key or None


def describe_failure(error: Exception, key: str | None) -> str:
    """Returns one short printable line, without the key: some servers repeat a key that they reject."""
    text = "timed out" if isinstance(error, httpx.TimeoutException) else str(error) or type(error).__name__
    text = text.replace(key, "***") if key else text
    return "".join(filter(str.isprintable, " ".join(text.split())))[:240]


def error_message(body: object) -> str:
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return str(body)
