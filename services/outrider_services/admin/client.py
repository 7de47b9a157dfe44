"""The admin API, as the commands call it."""

import time
from typing import Any
from urllib.parse import quote

import httpx

from outrider_services.bench.arms import api_root, checked_key
from outrider_services.bench.stream import describe_failure, error_message
from outrider_services.command_error import CommandError

_TIMEOUT_S = 120
_POLL_S = 0.5


class Unreachable(CommandError):
    """The server, or its registry, may be back soon."""


class AdminClient:
    def __init__(self, url: str, admin_key: str | None) -> None:
        self._root = api_root(url).removesuffix("/v1")
        self._key = checked_key(admin_key)
        self._http = httpx.Client(
            base_url=f"{self._root}/admin",
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=_TIMEOUT_S,
            transport=httpx.HTTPTransport(),  # a transport of our own bypasses proxies
        )

    def get(self, *path: str) -> Any:
        return self._call("GET", path)

    def post(self, *path: str, **body: Any) -> Any:
        return self._call("POST", path, json=body)

    def send(self, method: str, *path: str, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, "/".join(quote(part, safe="") for part in path), **options)
        except httpx.HTTPError as error:
            cause = describe_failure(error, self._key)
            raise Unreachable(f"cannot reach {self._root} ({cause}); is it running?") from None
        if not response.is_success:
            raise _explain(response)
        return response

    def replicas(self, *roles: str) -> list[dict[str, Any]]:
        return [replica for replica in self.get("status")["replicas"] if replica["role"] in roles]

    def wait_until_serving(self, version: str, timeout_s: float = 60) -> None:
        deadline = time.monotonic() + timeout_s
        current = (version, None)  # a target has none while its draft replica is away
        while behind := [entry for entry in self.replicas("draft", "target") if entry["draft_version"] not in current]:
            if time.monotonic() > deadline:
                cause = next((entry["draft_error"] for entry in behind if entry["draft_error"]), "it is still loading")
                role, found = behind[-1]["role"], behind[-1]["draft_version"]
                raise CommandError(f"{version} is active, but a {role} still uses {found}: {cause}")
            time.sleep(_POLL_S)

    def _call(self, method: str, path: tuple[str, ...], **options: Any) -> Any:
        response = self.send(method, *path, **options)
        try:
            return response.json()
        except ValueError:
            raise CommandError(f"{self._root} does not answer as an Outrider server does") from None


def _explain(response: httpx.Response) -> CommandError:
    try:
        message = error_message(response.json())
    except ValueError:
        message = f"HTTP {response.status_code} {response.reason_phrase}; is this an Outrider server?"
    if response.status_code == 401:
        message = "missing or wrong admin key; give it with --admin-key or OUTRIDER_ADMIN_KEY"
    return (Unreachable if response.status_code == 503 else CommandError)(message)
