"""Turns the options of one source, which may be vLLM's, into Outrider's own."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from outrider.errors import StartupError, shorten
from outrider.models.model_names import is_local, with_revision
from outrider_cluster.config.variables import is_service_link
from outrider_cluster.config.vllm.speculation import KEY_FLAGS, choose_draft
from outrider_cluster.config.vllm.table import RULES, Kind, Rule
from outrider_cluster.config.vllm.values import read_json, read_object, read_size

POSITIONAL = "model_tag"
KEY_VARIABLE = "VLLM_API_KEY"


def _keep(value: Any) -> Any:
    return value


def _to_gib(value: Any) -> float:
    with suppress(ValueError, OverflowError):
        return int(str(read_size(value))) / (1 << 30)
    raise ValueError("must be a number of bytes, such as 512M")


def _join_origins(value: Any) -> str:
    if not isinstance(origins := read_json(value), list) or not all(isinstance(origin, str) for origin in origins):
        raise ValueError("must be a JSON list of origins")
    return ",".join(origins)


# By vLLM's name: our option, and the function that converts the value.
_RENAMED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    POSITIONAL: ("target", _keep),
    "model": ("target", _keep),
    "tensor_parallel_size": ("tensor_parallel", _keep),
    "device_memory_utilization": ("gpu_memory_utilization", _keep),
    "kv_cache_memory_bytes": ("kv_cache_gb", _to_gib),
    "max_num_queued_reqs": ("max_requests", _keep),
    "shutdown_timeout": ("drain_seconds", _keep),
    "async_scheduling": ("overlap", _keep),
    "allowed_origins": ("cors_origins", _join_origins),
}
_KINDS = {
    **dict.fromkeys((*_RENAMED, *KEY_FLAGS, "speculative_config", "tokenizer_revision"), Kind.VALUE),
    **{name: rule.kind for name, rule in RULES.items()},
    "async_scheduling": Kind.SWITCH,
}
_NEGATIONS = {f"no_{name}": name for name, kind in _KINDS.items() if kind is Kind.SWITCH}


@dataclass
class Translated:
    options: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # by option: how the operator wrote it
    notices: list[str] = field(default_factory=list)

    def set(self, option: str, value: Any, origin: str) -> None:
        if option in self.options and not _are_equal(self.options[option], value):
            raise StartupError(f"{self.origins[option]} and {origin} are one option, but their values differ")
        self.options[option], self.origins[option] = value, origin


def find_kind(name: str) -> Kind | None:
    """Returns how an option takes its value, or None unless it is vLLM's alone. Names have underscores."""
    return _KINDS.get(_NEGATIONS.get(name, name))


def translate(given: Mapping[str, Any], spell: Callable[[str], str]) -> Translated:
    """`spell` writes an option's name as the source does. Our own options pass unchanged."""
    result, speculation = Translated(), Translated()
    for written, value in given.items():
        name, origin = _NEGATIONS.get(written, written), spell(written)
        with _naming(origin):
            if _KINDS.get(name) is Kind.SWITCH:
                if not isinstance(value, bool):
                    raise ValueError("must be true or false")
                value = value == (name == written)
            if name in RULES:
                result.notices.append(f"{origin} {_apply(RULES[name], value)}")
            elif name in KEY_FLAGS:
                speculation.set(KEY_FLAGS[name], value, origin)
            elif name == "speculative_config":
                for key, inner in read_object(value).items():
                    speculation.set(key, inner, origin)
            elif name != "tokenizer_revision":
                option, convert = _RENAMED.get(name, (name, _keep))
                result.set(option, convert(value), origin)
    if speculation.options:
        with _naming(origin := next(iter(speculation.origins.values()))):
            draft, notices = choose_draft(speculation.options, result.options.get("target"))
        result.notices += [f"{origin} {notice}" for notice in notices]
        if draft:
            result.set("draft", draft, origin)
    if "tokenizer_revision" in given:
        _pin_tokenizer(result, given["tokenizer_revision"], spell("tokenizer_revision"))
    return result


def read_variables(environment: Mapping[str, str], *, has_keys: bool) -> Translated:
    """Takes the API key from vLLM's variables, unless there are others. Clients set it too, often to EMPTY."""
    result = Translated()
    if (key := environment.get(KEY_VARIABLE)) is not None:
        if has_keys:
            result.notices.append(f"{KEY_VARIABLE} is not read, since other API keys are given")
        else:
            result.set("api_key", key, KEY_VARIABLE)
    names = [name for name in environment if name.startswith("VLLM_") and name != KEY_VARIABLE]
    if unread := sorted(name for name in names if not is_service_link(name, environment[name])):
        result.notices.append(f"of vLLM's variables only {KEY_VARIABLE} is read, not {shorten(', '.join(unread), 300)}")
    return result


def _apply(rule: Rule, value: Any) -> str:
    """Returns the notice for a value that is accepted."""
    text = value.strip() if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)
    if rule.accepted is None or text.lower() in rule.accepted:
        return f"changes nothing here: {rule.reason}"
    # Where no value is accepted it is not quoted, since it may be a token.
    quoted = f"{shorten(text, 60)!r} " if rule.accepted and rule.kind is not Kind.SWITCH else ""
    raise ValueError(f"{quoted}is not supported: {rule.reason}")


def _pin_tokenizer(result: Translated, revision: Any, origin: str) -> None:
    with _naming(origin):
        name = result.options.get("tokenizer") or result.options.get("target")
        if not (isinstance(name, str) and isinstance(revision, str) and revision.strip()):
            raise ValueError("must be a name, with the model or --tokenizer given beside it")
        if is_local(name):
            result.notices.append(f"{origin} changes nothing here: the tokenizer is a local path")
        else:
            result.options["tokenizer"] = with_revision(name.strip(), revision.strip())


def _are_equal(*values: Any) -> bool:
    """A flag gives text, or a list of it, where a file or a conversion gives a number or one name."""
    first, second = (each[0] if isinstance(each, list | tuple) and len(each) == 1 else each for each in values)
    if isinstance(first, str) != isinstance(second, str):
        with suppress(TypeError, ValueError):
            return float(first) == float(second)
    return bool(first == second)


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise StartupError(f"{origin} {error}") from None
