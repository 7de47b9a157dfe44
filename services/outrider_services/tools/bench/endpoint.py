"""An arm connected to its server: what to send there, and how to keep the arms from sharing its caches."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from outrider_services.tools.bench.arms import Arm
from outrider_services.tools.bench.settings import Settings
from outrider_services.tools.bench.stream import Reply, ReplyError, check_status, read_reply
from outrider_services.tools.bench.workload import Row
from outrider_services.tools.errors import CommandError
from outrider_services.tools.http_helpers import client_tls, describe_failure, describe_unreachable

# The fields that keep caches apart, by `owned_by` in /v1/models. Outrider rejects unknown fields, so no set fits all.
_ISOLATION = {
    "outrider": ("cache_salt", "store"),
    "vllm": ("cache_salt", "store"),
    "llamacpp": ("cache_prompt",),
}
_ALL_ISOLATION = ("cache_salt", "store", "cache_prompt")
# A server fills what a request omits from the model's defaults or its own, and arms must sample alike.
_NO_TRUNCATION = {"top_p": 1.0, "top_k": -1, "min_p": 0.0}
_SAMPLING = {
    "outrider": _NO_TRUNCATION | {"repetition_penalty": 1.0},
    "vllm": _NO_TRUNCATION | {"repetition_penalty": 1.0},
    "llamacpp": _NO_TRUNCATION | {"top_k": 0, "repeat_penalty": 1.0},
}
_WARM_UP_PROMPT = "Before the measurements begin, list the months of the year in order."
_WARM_UP_TOKENS = 16
_CONNECT_SECONDS = 10.0


@dataclass(frozen=True)
class Endpoint:
    arm: Arm
    settings: Settings
    model: str
    owned_by: str | None
    isolation: tuple[str, ...]
    learns: bool = False  # whether the server trains on this key's requests
    sampling: dict[str, float] = field(default_factory=dict)  # sent unless a row or the arm sets its own

    def for_training(self) -> "Endpoint":
        """Returns the endpoint as an ordinary client uses it: requests are logged and replies remembered."""
        if not self.learns:
            raise CommandError(
                f"{self.arm.url} would not learn from these requests: it needs a draft model and --learn, "
                "and with a keys file, a tenant with 'learn: true'"
            )
        return replace(self, isolation=())

    def body(self, row: Row, salt: str, number: int) -> dict[str, Any]:
        body: dict[str, Any] = {"max_tokens": self.settings.max_tokens, "temperature": self.settings.temperature}
        isolation = {"cache_salt": salt, "store": False, "cache_prompt": False}
        body |= self.sampling | row.fields | {name: isolation[name] for name in self.isolation}
        if self.settings.logprobs:
            # Left to itself, llama.cpp sends 20 alternatives for each token.
            body |= {"logprobs": True, "top_logprobs": 1} if row.is_chat else {"logprobs": 1}
        body |= self.arm.body
        if body["temperature"] != 0:
            body.setdefault("seed", self.settings.seed + number)
        return body | {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}

    async def complete(self, client: httpx.AsyncClient, row: Row, salt: str, number: int, arrival: float) -> Reply:
        url = f"{self.arm.url}/{'chat/' * row.is_chat}completions"
        headers = self.arm.headers | {"Content-Type": "application/json"}
        content = json.dumps(self.body(row, salt, number))
        async with client.stream("POST", url, content=content, headers=headers) as response:
            return await read_reply(response, lambda: time.perf_counter() - arrival)

    def warnings(self) -> Iterator[str]:
        name, body = self.arm.name, self.arm.body
        if self.owned_by not in _ISOLATION:
            yield f"arm {name}: cannot assure that a server owned by {self.owned_by!r} keeps caches apart"
            yield f"arm {name}: that server's own defaults apply to top_p, top_k and the penalties"
        if own := [key for key in _ALL_ISOLATION if body.get(key, False) is not False]:
            yield f"arm {name}: its body sets {' and '.join(own)}, so it may profit from earlier requests"
        if "speculation" in body and self.owned_by != "outrider":
            yield f"arm {name}: the server is not Outrider, and probably ignores the speculation field"


def open_client(timeout: float) -> httpx.AsyncClient:
    # No request waits for a connection or finds one gone stale. A transport of our own also bypasses proxies.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(
        transport=httpx.AsyncHTTPTransport(client_tls(), limits=limits),
        timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
        headers={"Accept-Encoding": "identity"},
    )


def fresh_salt() -> str:
    return uuid.uuid4().hex


async def connect(client: httpx.AsyncClient, arm: Arm, settings: Settings, chat: bool) -> Endpoint:
    """Identifies the server, and warms it up with a request that also checks that it accepts the arm's fields."""
    try:
        model, owned_by, learns = await discover(client, arm)
        isolation, sampling = _ISOLATION.get(owned_by or "", _ALL_ISOLATION), _SAMPLING.get(owned_by or "", {})
        endpoint = Endpoint(arm, settings, model, owned_by, isolation, learns, sampling)
        try:
            await _warm_up(client, endpoint, chat)
        except ReplyError as error:
            if owned_by in _ISOLATION or error.status not in (400, 422):
                raise
            # An unknown server is offered every isolation field, and gets none if it refuses them.
            endpoint = replace(endpoint, isolation=())
            await _warm_up(client, endpoint, chat)
    except (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout) as error:
        raise CommandError(describe_unreachable(arm.url, error, arm.key)) from None
    except (httpx.HTTPError, ReplyError) as error:
        needs_key = isinstance(error, ReplyError) and error.status in (401, 403)
        hint = " (give its key with --api-key, or key= in --arm)" * needs_key
        raise CommandError(f"arm {arm.name} at {arm.url}: {describe_failure(error, arm.key)}{hint}") from None
    return endpoint


async def discover(client: httpx.AsyncClient, arm: Arm) -> tuple[str, str | None, bool]:
    """Returns the model's name, its `owned_by`, and whether the server learns from this key's requests."""
    response = await client.get(f"{arm.url}/models", headers=arm.headers)
    if response.status_code not in (404, 405):
        await check_status(response)
    try:
        entries = response.json()["data"]
        owners = {str(entry["id"]): str(entry.get("owned_by") or "") for entry in entries}
    except (ValueError, TypeError, KeyError):
        entries, owners = [], {}
    model = arm.model or next(iter(owners), None)
    if model is None:
        raise ReplyError("it lists no models; check the URL, or name one with --model")
    return (
        model,
        owners.get(model, next(iter(owners.values()), None)),
        any(entry.get("learns_from_requests") for entry in entries),
    )


async def _warm_up(client: httpx.AsyncClient, endpoint: Endpoint, chat: bool) -> None:
    prompt = {"messages": [{"role": "user", "content": _WARM_UP_PROMPT}]} if chat else {"prompt": _WARM_UP_PROMPT}
    row = Row(0, None, {**prompt, "max_tokens": _WARM_UP_TOKENS})
    await endpoint.complete(client, row, fresh_salt(), 0, time.perf_counter())
