"""Picks a request's target, by load and by which prefix cache probably holds the start of its prompt."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence

_CHUNK_TOKENS = 128  # longer than a chat template's opening, which every target soon has
_TOKENS_PER_REQUEST = 256  # this many cached tokens outweigh one more request on a target
_REMEMBERED_CHUNKS = 1 << 16


class LoadBalancer:
    def __init__(self) -> None:
        self._sent: OrderedDict[tuple[str, int], None] = OrderedDict()  # (replica, a prefix's hash), oldest first

    def choose(self, loads: Mapping[str, int], cache_namespace: Hashable, tokens: Sequence[int]) -> str:
        """Returns a key of `loads`, which counts each replica's requests. Namespaces share no cached prefix."""
        prefixes = [hash(cache_namespace)]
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
