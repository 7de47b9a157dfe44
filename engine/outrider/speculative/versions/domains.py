"""Routes a prompt to a domain by a signature: the pairs of adjacent tokens that recur in the domain's prompts.

A reply shows where it was routed. So each tenant has its own signature, learned from and used for its own prompts only.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from outrider.errors import StartupError
from outrider.model_files.json_files import read_json

CONFIG_KEY = "outrider_routing"
_FORMAT_VERSION = 2
READ_TOKENS = 256  # at each end of a prompt, which is where its instructions are
_MIN_SHARE, _MAX_PAIRS = 0.1, 512
_EVERYWHERE, _MIN_OTHERS = 0.9, 8  # a pair in this share of other prompts is the chat template's
_MISSED_SHARE, _MARGIN, _MIN_THRESHOLD = 0.05, 0.9, 0.2


def join_pair(first: int, second: int) -> int:
    return first << 32 | second


def read_pairs(prompt: Sequence[int]) -> set[int]:
    ends = prompt[:READ_TOKENS], prompt[-READ_TOKENS:]
    return {join_pair(first, second) for tokens in ends for first, second in pairwise(tokens)}


@dataclass(frozen=True)
class Signature:
    weights: Mapping[int, float]  # by pair; they add up to 1
    threshold: float

    @classmethod
    def learn(cls, prompts: Sequence[Sequence[int]], others: Sequence[Sequence[int]]) -> Self | None:
        """Returns None if the domain's prompts have too little wording in common."""
        own = [read_pairs(prompt) for prompt in prompts]
        counts = Counter(pair for pairs in own for pair in pairs)
        elsewhere = Counter(pair for prompt in others for pair in read_pairs(prompt))
        common = {
            pair: count
            for pair, count in counts.most_common(_MAX_PAIRS)
            if count >= max(2, _MIN_SHARE * len(own))
            and (len(others) < _MIN_OTHERS or elsewhere[pair] < _EVERYWHERE * len(others))
        }
        total = sum(common.values())
        weights = {pair: count / total for pair, count in common.items()}
        scores = sorted(cls(weights, 0).score(pairs) for pairs in own)
        threshold = _MARGIN * scores[int(len(scores) * _MISSED_SHARE)]
        return cls(weights, threshold) if threshold >= _MIN_THRESHOLD else None

    @classmethod
    def parse(cls, stored: object) -> Self:
        match stored:
            case {"threshold": float(threshold), "pairs": list(pairs)}:
                if threshold > 0 and all(map(_is_weighted_pair, pairs)):
                    return cls({join_pair(first, second): weight for first, second, weight in pairs}, threshold)
        raise ValueError("not a signature")

    def describe(self) -> dict[str, Any]:
        pairs = [[pair >> 32, pair & 0xFFFFFFFF, round(weight, 6)] for pair, weight in self.weights.items()]
        return {"threshold": self.threshold, "pairs": pairs}

    def score(self, pairs: set[int]) -> float:
        return sum(self.weights[pair] for pair in pairs & self.weights.keys())


def learn_routing(
    prompts: Mapping[str, Sequence[Sequence[int]]], others: Mapping[str, Sequence[Sequence[int]]]
) -> dict[str, Any]:
    """Returns the value of CONFIG_KEY, from each tenant's prompts in the domain and outside it."""
    learned = {tenant: Signature.learn(own, others.get(tenant, [])) for tenant, own in prompts.items()}
    return {"format": _FORMAT_VERSION, "tenants": {tenant: own.describe() for tenant, own in learned.items() if own}}


def read_routing(folder: Path, tenants: Collection[str]) -> dict[str, Signature]:
    """Returns a draft's signatures, by tenant. `tenants` are those whose text the draft has learned."""
    with suppress(ValueError):
        match stored := read_json(folder / "config.json").get(CONFIG_KEY):
            case None | {"format": 3, "kinds": _}:  # a shared draft's kinds route to no domain
                return {}
            case {"format": 1}:  # one signature for all of the tenants, so it is nobody's own if there are several
                signature = Signature.parse(stored)
                return dict.fromkeys(tenants, signature) if len(tenants) == 1 else {}
            case {"format": 2, "tenants": dict(described)}:
                return {tenant: Signature.parse(own) for tenant, own in described.items()}
    raise damaged_routing(folder)


def damaged_routing(folder: Path) -> StartupError:
    return StartupError(f"{folder / 'config.json'}: {CONFIG_KEY} is damaged, or from a later release")


def route(prompt: Sequence[int], signatures: Mapping[str, Signature]) -> str | None:
    """Returns the domain that fits best, if any does. `signatures` are those of the prompt's tenant, by domain."""
    pairs = read_pairs(prompt)
    fit, domain = max((own.score(pairs) / own.threshold, domain) for domain, own in signatures.items())
    return domain if fit >= 1 else None


def _is_weighted_pair(entry: object) -> bool:
    match entry:
        case [int(), int(), float(weight)]:
            return 0 <= weight <= 1
    return False
