"""Tells whether a prompt is of a kind that the shared draft has learned. For any other, its base drafts better.

A kind's signature is the wording that nearly all of its prompts have, and a prompt that lacks more than a few pairs
of it is of another kind. The chat template is in every prompt, so it is never what a prompt lacks. Free-form prompts
share nothing but the template, so their kind takes in every prompt. Each tenant has its own kinds.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from outrider.model_files.json_files import read_json
from outrider.speculative.versions.domains import (
    CONFIG_KEY,
    READ_TOKENS,
    Signature,
    damaged_routing,
    join_pair,
    read_pairs,
)

Kinds = Sequence[Signature]  # none at all means that the tenant's traffic is too varied to leave any prompt out

_FORMAT_VERSION = 3  # 1 and 2 are a domain's
_NEARLY_ALL = 0.9
_MAX_MISSING = 4  # pairs: a changed word or date takes away two or three
_MIN_PAIRS = 14  # of a signature, so that it reaches past the template's tokens into an instruction or a system prompt
_OWN_WORDING = 10  # pairs after the opening: more than a template has after the last message
_MIN_PROMPTS = 12  # for a tenant's first kinds
_STRAY_SHARE = 0.03  # fewer prompts than this, with no wording in common, are not a kind of traffic
_MIN_GROUP, _GROUP_SHARE = 3, 0.1
_MAX_KINDS, _MAX_COMPARED_PAIRS = 16, 512


class _Prompt(NamedTuple):
    tokens: Sequence[int]
    pairs: set[int]


class _Wording(NamedTuple):
    """The pairs that nearly all of some prompts have."""

    opening: list[int]  # those of the tokens that they start with, in order
    rest: set[int]

    @property
    def is_own(self) -> bool:
        return len(self.rest) >= _OWN_WORDING


def is_familiar(prompt: Sequence[int], kinds: Kinds) -> bool:
    return not kinds or _fits(read_pairs(prompt), kinds)


def learn_kinds(prompts: Sequence[Sequence[int]], known: Kinds | None = None) -> Kinds | None:
    """Returns the `known` kinds, and new ones for the prompts that fit none. Returns None if it is too soon to tell."""
    if not known and (known is not None or len(prompts) < _MIN_PROMPTS):
        return known
    kinds, left = list(known or ()), [_Prompt(tokens, read_pairs(tokens)) for tokens in prompts]
    while len(left := [prompt for prompt in left if not _fits(prompt.pairs, kinds)]) > 1:
        wording = _find_wording(left)
        if not wording.is_own and (group := _find_group(left)):
            wording = _find_wording(group)
        elif len(left) < _STRAY_SHARE * len(prompts) and not (wording.is_own and len(left) >= _MIN_GROUP):
            break
        signature = _sign(wording)
        if signature is None or signature in kinds or len(kinds) == _MAX_KINDS:
            return []
        kinds.append(signature)
    return kinds


def describe_kinds(by_tenant: Mapping[str, Kinds]) -> dict[str, Any]:
    """Returns the value of CONFIG_KEY."""
    described = {tenant: [kind.describe() for kind in kinds] for tenant, kinds in by_tenant.items()}
    return {"format": _FORMAT_VERSION, "kinds": described}


def read_kinds(folder: Path) -> dict[str, Kinds]:
    """Returns the kinds of prompt that a shared draft has learned, by tenant."""
    if not (path := folder / "config.json").is_file():  # a GGUF file has none
        return {}
    with suppress(ValueError):
        match read_json(path).get(CONFIG_KEY):
            case None | {"format": 1 | 2}:
                return {}
            case {"format": 3, "kinds": dict(described)} if all(isinstance(own, list) for own in described.values()):
                return {tenant: list(map(Signature.parse, own)) for tenant, own in described.items()}
    raise damaged_routing(folder)


def _fits(pairs: set[int], kinds: Kinds) -> bool:
    return any(kind.score(pairs) >= kind.threshold for kind in kinds)


def _find_wording(prompts: Sequence[_Prompt]) -> _Wording:
    needed, opening = _NEARLY_ALL * len(prompts), list[int]()
    alike = [prompt.tokens for prompt in prompts]
    while True:
        place = len(opening)
        commonest = Counter(tokens[place] for tokens in alike if place < len(tokens)).most_common(1)
        if not commonest or commonest[0][1] < needed:
            break
        opening.append(commonest[0][0])
        alike = [tokens for tokens in alike if place < len(tokens) and tokens[place] == opening[-1]]
    pairs = [join_pair(*pair) for pair in pairwise(opening)]
    counts = Counter(pair for prompt in prompts for pair in prompt.pairs)
    shared = {pair for pair, count in counts.items() if count >= needed}
    return _Wording(pairs[: READ_TOKENS - 1], shared.difference(pairs))


def _find_group(prompts: Sequence[_Prompt]) -> list[_Prompt] | None:
    """Returns the largest group with wording that sets it apart: the prompts that have one pair of that wording."""
    counts = Counter(pair for prompt in prompts for pair in prompt.pairs)
    least, most = max(_MIN_GROUP, _GROUP_SHARE * len(prompts)), _NEARLY_ALL * len(prompts)
    pairs = [pair for pair, count in counts.most_common() if least <= count < most][:_MAX_COMPARED_PAIRS]
    has = np.array([[pair in prompt.pairs for pair in pairs] for prompt in prompts], np.float32)
    together = has.T @ has  # [pairs, pairs]: how many prompts have both
    num_shared = np.count_nonzero(together >= _NEARLY_ALL * together.diagonal()[:, None], axis=1)
    if not len(places := np.flatnonzero(num_shared > _MAX_MISSING)):
        return None
    return [prompt for prompt in prompts if pairs[places[0]] in prompt.pairs]


def _sign(wording: _Wording) -> Signature | None:
    """Returns None if every prompt would fit.

    It takes no more of the opening than it needs, so that a kind is still known under another system prompt.
    """
    pairs = set(wording.rest)
    for pair in reversed(wording.opening):
        if len(pairs) < _MIN_PAIRS:
            pairs.add(pair)
    if len(pairs) <= _MAX_MISSING:
        return None
    return Signature(dict.fromkeys(sorted(pairs), 1 / len(pairs)), 1 - (_MAX_MISSING + 0.5) / len(pairs))
