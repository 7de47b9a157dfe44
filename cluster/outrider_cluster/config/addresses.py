"""Checks the addresses of services at start, without calling them: a service that is down must not stop serving."""

import re
from pathlib import Path

from outrider.errors import first_line

DEFAULT_URL = "http://127.0.0.1:8000"  # of a server that was started without --host and --port
_BROKER = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?")


def check_brokers(text: str) -> str:
    brokers = [broker.strip() for broker in text.split(",")]
    if not all((match := _BROKER.fullmatch(broker)) and 0 < int(match["port"] or 1) < 65536 for broker in brokers):
        raise ValueError("must be HOST:PORT, or several with commas between them")
    return ",".join(brokers)


def check_redis_url(url: str) -> None:
    from redis.connection import parse_url

    try:
        parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:  # its message may quote the password
        raise ValueError("must be a URL such as redis://HOST:6379/0, rediss://... or unix://...") from None


def check_store_url(url: str) -> str:
    """Returns the URL, with a plain path made absolute, because replicas have another working directory."""
    if "://" not in url:
        return str(Path(url).absolute())
    import fsspec

    try:
        fsspec.get_filesystem_class(url.partition("://")[0].partition("::")[0])
    except (ValueError, ImportError) as error:
        raise ValueError(f"cannot be used: {first_line(error)}") from None
    return url


def check_hosts(hosts: str) -> str:
    """Returns the hosts as the Host header is compared: in lower case, with no brackets and no final dot."""
    cleaned = [host.strip().lower().removesuffix(".") for host in hosts.split(",")]
    for host in cleaned:
        if not re.fullmatch(r"\*|[a-z0-9_-][a-z0-9_.-]*|\[[0-9a-f:.]+\]", host):
            raise ValueError(f"must list names such as llm.example.com, with no scheme or port, not {host!r}")
    return ",".join(host.strip("[]") for host in cleaned)


def check_origins(origins: str) -> str:
    """Returns the origins as browsers send them, or they would never match."""
    cleaned = [origin.strip().removesuffix("/").lower() for origin in origins.split(",")]
    for origin in cleaned:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+", origin):
            raise ValueError(f"must list origins such as https://example.com:8443, not {origin!r}")
    return ",".join(cleaned)
