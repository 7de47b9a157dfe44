"""Caches the results of trial.py, by tenant: a hit saves a second, which would reveal another tenant's grammar."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from outrider.sampling.grammar.trial import prepare_grammar

_SMALL_GRAMMAR = 16 << 10
# Two LRU caches bound the memory, and keep a few huge grammars from pushing out all the usual ones.
_MAX_SMALL, _MAX_LARGE = 1024, 32


class TrialCache:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._small: OrderedDict[tuple[str, str], str] = OrderedDict()  # by tenant and grammar, oldest first
        self._large: OrderedDict[tuple[str, str], str] = OrderedDict()

    def prepare_grammar(self, grammar: str, tenant: str, is_forgotten: Callable[[], bool]) -> str:
        """`is_forgotten` is asked after the trial, since a purge may come during it."""
        key = tenant, grammar
        cache, room = (self._small, _MAX_SMALL) if len(grammar) <= _SMALL_GRAMMAR else (self._large, _MAX_LARGE)
        with self._lock:
            if key in cache:
                cache.move_to_end(key)
                return cache[key]
        prepared = prepare_grammar(grammar)
        with self._lock:
            if not is_forgotten():
                cache[key] = prepared
                if len(cache) > room:
                    cache.popitem(last=False)
        return prepared

    def forget(self, tenant: str) -> None:
        with self._lock:
            for cache in (self._small, self._large):
                for key in [key for key in cache if key[0] == tenant]:
                    del cache[key]
