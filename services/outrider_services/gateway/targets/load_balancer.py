"""Picks a request's target, by load and by where its prompt's beginning is probably cached."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence

_CHUNK_TOKENS = 128  # longer than a chat template's opening, which every target soon has
_TOKENS_PER_REQUEST = 256  # a target with one more request is worth it for this many cached tokens
_REMEMBERED_CHUNKS = 1 << 16


class LoadBalancer:
    def __init__(self) -> None:
        self._sent: OrderedDict[tuple[str, int], None] = OrderedDict()  # (replica, a prefix's hash), oldest first

    def choose(self, loads: Mapping[str, int], scope: Hashable, tokens: Sequence[int]) -> str:
        """`loads` are each replica's requests. Prefixes are cached only within a scope."""
        prefixes = [hash(scope)]
        for end in range(_CHUNK_TOKENS, len(tokens) + 1, _CHUNK_TOKENS):
            prefixes.append(hash((prefixes[-1], *tokens[end - _CHUNK_TOKENS : end])))
        del prefixes[0]

        def cost(replica: str) -> tuple[int, int]:
            num_cached = _CHUNK_TOKENS * sum((replica, prefix) in self._sent for prefix in prefixes)
            return loads[replica] * _TOKENS_PER_REQUEST - num_cached, -num_cached

        chosen = min(loads, key=cost)
        for prefix in reversed(prefixes):  # so that a prefix's tail is forgotten before its head
            self._sent[chosen, prefix] = None
            self._sent.move_to_end((chosen, prefix))
        while len(self._sent) > _REMEMBERED_CHUNKS:
            self._sent.popitem(last=False)
        return chosen
