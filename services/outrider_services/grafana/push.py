"""Installs the dashboards through Grafana's HTTP API."""

import json
from collections.abc import Iterator
from importlib.resources import files
from urllib.parse import unquote, urlsplit

from grafana_client.api import GrafanaApi
from grafana_client.client import GrafanaClientError, GrafanaException

from outrider.errors import first_line
from outrider_services.bench.arms import checked_key
from outrider_services.command_error import CommandError

_NAMES = ("serving", "speculation", "learning")
_FOLDER_UID, _FOLDER_TITLE = "outrider", "Outrider"
_TIMEOUT_S = 30


def push_dashboards(url: str, token: str | None) -> Iterator[str]:
    """Yields each one's link as it is installed."""
    root, login = _split_login(url)
    # The client joins "api" to the path with no slash.
    grafana = GrafanaApi.from_url(f"{root}/", checked_key(token) or login, _TIMEOUT_S)
    try:
        _make_folder(grafana)
        for name in _NAMES:
            dashboard = json.loads(files(__package__).joinpath(f"{name}.json").read_bytes())
            answer = grafana.dashboard.update_dashboard(
                {"dashboard": dashboard, "folderUid": _FOLDER_UID, "overwrite": True}
            )
            if not isinstance(answer, dict) or answer.get("status") != "success":
                raise CommandError(f"{root} does not answer as Grafana does")
            yield f"{root}/d/{dashboard['uid']}"
    except GrafanaException as error:
        if error.status_code in (401, 403):
            raise CommandError("Grafana refused: give --token, of a service account with the Editor role") from None
        raise CommandError(f"{root}: {first_line(error)[:300]}") from None
    except OSError as error:  # the base of the HTTP client's errors
        raise CommandError(f"cannot reach Grafana at {root} ({type(error).__name__})") from None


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


def _make_folder(grafana: GrafanaApi) -> None:
    try:
        grafana.folder.get_folder(_FOLDER_UID)
    except GrafanaClientError as error:
        if error.status_code not in (403, 404):  # an Editor is told 403 of a folder that does not exist
            raise
        grafana.folder.create_folder(_FOLDER_TITLE, _FOLDER_UID)
