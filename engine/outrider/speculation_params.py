"""The `speculation` field of a request, parsed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate
from operator import mul
from typing import Any

from outrider.errors import RequestError, shorten
from outrider.names import DOMAIN_RULE, is_domain

MAX_TREE_NODES = 128
_MAX_NAME = 100
_ONLY_VERSION = "base"  # any other would let a client make the server load weights


class Verifier(StrEnum):
    COUPLED = "coupled"
    REJECTION = "rejection"
    REJECTION_WITH_REPLACEMENT = "rejection-with-replacement"


@dataclass(frozen=True)
class Speculation:
    drafter: str | None = None
    # Children per node at each depth: a chain is all ones, and () is off. None leaves it to the controller.
    shape: tuple[int, ...] | None = None
    verifier: Verifier = Verifier.COUPLED
    domain: str | None = None  # None routes by the prompt
    wants_base: bool = False  # the weights that the engine was started with, whatever version is active


def parse_speculation(value: object) -> Speculation:
    if value == "auto":
        return Speculation()
    if value == "off":
        return Speculation(shape=())
    if type(value) is int:
        return Speculation("model" if value else None, _chain(value))
    if isinstance(value, Mapping):
        return _parse_object({key: item for key, item in value.items() if item is not None})
    raise _invalid('must be "auto", "off", an integer or an object')


def count_nodes(shape: Sequence[int]) -> int:
    return sum(accumulate(shape, mul))


def _parse_object(fields: dict[str, Any]) -> Speculation:
    if unknown := fields.keys() - {"drafter", "length", "tree", "verifier", "domain", "version"}:
        keys = "drafter, length, tree, verifier, domain and version"
        raise _invalid(f"has no key {shorten(min(map(str, unknown)))!r}; its keys are {keys}")
    if "domain" in fields and not is_domain(fields["domain"]):
        raise _invalid(f"domain {DOMAIN_RULE}")
    if fields.get("version", _ONLY_VERSION) != _ONLY_VERSION:
        raise _invalid(f'version must be "{_ONLY_VERSION}"; leave it out for the active version')
    if "version" in fields and "domain" in fields:
        raise _invalid("version and domain cannot both be given, because the base draft has no domains")
    if not isinstance(drafter := fields.get("drafter", ""), str) or len(drafter) > _MAX_NAME:
        raise _invalid("drafter must be a name")
    verifier = fields.get("verifier", Verifier.COUPLED)
    if verifier not in list(Verifier):
        raise _invalid(f"verifier must be one of {', '.join(Verifier)}")
    shape = _chain(fields["length"]) if "length" in fields else None
    if "tree" in fields:
        tree = _tree(fields["tree"])
        if shape is not None and len(shape) != len(tree):
            raise _invalid("length must equal the depth of tree when both are given")
        shape = tree
    return Speculation(fields.get("drafter"), shape, Verifier(verifier), fields.get("domain"), "version" in fields)


def _chain(length: object) -> tuple[int, ...]:
    if type(length) is not int or not 0 <= length <= MAX_TREE_NODES:
        raise _invalid(f"length must be an integer from 0 to {MAX_TREE_NODES}")
    return (1,) * length


def _tree(widths: object) -> tuple[int, ...]:
    if not isinstance(widths, list | tuple) or not all(type(n) is int and n > 0 for n in widths[:MAX_TREE_NODES]):
        raise _invalid("tree must be a list of positive integers")
    if len(widths) > MAX_TREE_NODES or sum(widths) > MAX_TREE_NODES or count_nodes(widths) > MAX_TREE_NODES:
        raise _invalid(f"tree may hold at most {MAX_TREE_NODES} nodes")
    return tuple(widths)


def _invalid(reason: str) -> RequestError:
    return RequestError(f"speculation {reason}", "speculation")
