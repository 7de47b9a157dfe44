"""Arms: the servers and settings that a run compares, parsed from the command line."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from outrider.outputs import BASE_VERSION
from outrider_services.tools.errors import CommandError
from outrider_services.tools.http_helpers import api_root, checked_key

_ARM_KEYS = ("url", "model", "key", "body")
# Arms that differed in these could not be timed, or would not be answering the same request.
_FIXED_FIELDS = frozenset({"messages", "prompt", "model", "n", "stream", "stream_options"})


@dataclass(frozen=True)
class Arm:
    name: str
    url: str
    model: str | None = None
    key: str | None = field(default=None, repr=False)
    body: dict[str, Any] = field(default_factory=dict)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}


def parse_arms(
    url: str, model: str | None, key: str | None, speculation: str | None, specs: Sequence[str]
) -> list[Arm]:
    main = Arm("default", api_root(url), model, checked_key(key))
    settings = [] if speculation is None else split_list(speculation)
    arms = [replace(main, name=text, body={"speculation": _speculation(text)}) for text in settings]
    arms += [_parse_arm(spec, main) for spec in specs]
    names = [arm.name for arm in arms]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise CommandError(f"two arms are named {repeated[0]!r}; --arm gives each a name of its own")
    return arms or [main]


def split_list(text: str) -> list[str]:
    """Splits at the commas that are outside JSON strings, objects and arrays."""
    items, depth = [""], 0
    for piece in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (piece in ("{", "[")) - (piece in ("}", "]"))
        if piece == "," and depth == 0:
            items.append("")
        else:
            items[-1] += piece
    return [item.strip() for item in items]


def _speculation(text: str) -> object:
    if text in ("off", "auto"):
        return text
    if text == BASE_VERSION:
        return {"version": text}
    if text.isdecimal() and len(text) < 10:
        return int(text)
    if text.startswith("{"):
        return _json_object(text, "--speculation")
    raise CommandError(f"--speculation takes off, auto, base, whole numbers and JSON objects, not {text!r:.80}")


def _parse_arm(spec: str, main: Arm) -> Arm:
    # A mistyped spec may hold a key, so no message repeats it.
    name, *items = split_list(spec)
    if not name or name.startswith("name=") or any(f"{key}=" in name for key in _ARM_KEYS):
        raise CommandError("--arm starts with a name and a comma, as in --arm peer,url=http://127.0.0.1:8080")
    given: dict[str, str] = {}
    for item in items:
        key, equals, value = item.partition("=")
        if not equals or key not in _ARM_KEYS or key in given:
            raise CommandError(f"--arm {name}: after the name come url=, model=, key= and body=, each at most once")
        given[key] = value
    body = _json_object(given.get("body", "{}"), f"--arm {name}: body")
    if fixed := body.keys() & _FIXED_FIELDS:
        raise CommandError(f"--arm {name}: body may not set {min(fixed)!r}")
    url = api_root(given.get("url", main.url))
    # The main server's key and model apply to that server alone.
    server = main if url == main.url else Arm(name, url)
    return Arm(name, url, given.get("model", server.model), checked_key(given.get("key", server.key)), body)


def _json_object(text: str, option: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise CommandError(f"{option} is not valid JSON ({error.msg}); put the option in single quotes") from None
    except (ValueError, RecursionError):
        raise CommandError(f"{option} is nested too deeply, or holds too long a number") from None
    if not isinstance(value, dict):
        raise CommandError(f"{option} must be a JSON object")
    return value
