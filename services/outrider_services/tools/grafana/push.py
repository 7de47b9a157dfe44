"""Installs the dashboards through Grafana's HTTP API."""

import ipaddress
import json
import os
import ssl
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from urllib.parse import unquote, urlsplit

import httpx

from outrider_services.tools.errors import CommandError
from outrider_services.tools.http_helpers import checked_key, describe_failure, error_message

_NAMES = ("serving", "speculation", "learning")
_FOLDER_UID, _FOLDER_TITLE = "outrider", "Outrider"
_TIMEOUT_S = 30


def push_dashboards(url: str, token: str | None) -> Iterator[str]:
    """Yields each dashboard's URL as it is installed."""
    root, login = _split_login(url)
    try:
        with _open_client(root, checked_key(token), login) as grafana:
            _make_folder(grafana, root)
            for name in _NAMES:
                dashboard = json.loads(files(__package__).joinpath(f"{name}.json").read_bytes())
                body = {"dashboard": dashboard, "folderUid": _FOLDER_UID, "overwrite": True}
                answer = _read_answer(grafana.post("dashboards/db", json=body), root)
                if not isinstance(answer, dict) or answer.get("status") != "success":
                    raise CommandError(f"{root} does not answer as Grafana does")
                yield f"{root}/d/{dashboard['uid']}"
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise CommandError(f"cannot reach Grafana at {root} ({describe_failure(error, token)})") from None


def _split_login(url: str) -> tuple[str, tuple[str, str] | None]:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:  # it is not quoted, because it may hold a password
        raise CommandError("--url must be like http://HOST:3000")
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}", login


def _open_client(root: str, token: str | None, login: tuple[str, str] | None) -> httpx.Client:
    try:
        return httpx.Client(
            base_url=f"{root}/api",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            auth=None if token else login,
            timeout=_TIMEOUT_S,
            follow_redirects=True,
            # The system's authorities, where a company's own is installed.
            verify=ssl.create_default_context(cafile=os.environ.get("REQUESTS_CA_BUNDLE") or None),
            trust_env=not _is_this_machine(urlsplit(root).hostname or ""),  # a proxy cannot reach our loopback
        )
    except (ImportError, ValueError):  # the proxy's URL is not quoted, because it may hold a password
        raise CommandError("the proxy in the environment is not an HTTP one; unset it, or name one") from None
    except OSError as error:
        raise CommandError(f"cannot read the file that REQUESTS_CA_BUNDLE names: {error.strerror}") from None


def _is_this_machine(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return f".{host}".endswith(".localhost")


def _make_folder(grafana: httpx.Client, root: str) -> None:
    response = grafana.get(f"folders/{_FOLDER_UID}")
    if response.status_code in (403, 404):  # an Editor is told 403 of a folder that does not exist
        response = grafana.post("folders", json={"title": _FOLDER_TITLE, "uid": _FOLDER_UID})
    _read_answer(response, root)


def _read_answer(response: httpx.Response, root: str) -> object:
    if response.status_code in (401, 403):
        raise CommandError("Grafana refused: give --token, of a service account with the Editor role")
    try:
        answer = response.json()
    except ValueError:
        raise CommandError(f"{root} does not answer as Grafana does (HTTP {response.status_code})") from None
    if not response.is_success:
        raise CommandError(f"{root}: HTTP {response.status_code}: {' '.join(error_message(answer).split())[:300]}")
    return answer
