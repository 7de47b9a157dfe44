"""Requests' hidden states, which are too large for the query log: a shard for each, in the checkpoint store.

NAMESPACE/features/ARRIVAL-TENANT-ID.DEPLOYMENT.safetensors, with the arrival in microseconds, and tenant and id as
digests. 7a5ff5d named no deployment.
Format 1 holds `format`, `temperature`, `tokens`, `top_ids` and `top_logprobs`, and for each tapped layer `layer.N`:
a row for every token but the last, as the bits of bfloat16.
"""

import hashlib
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Literal

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from outrider.core.tracer import Features, Trace
from outrider_learning.config import DEFAULT_STORE, Storage
from outrider_learning.log.record import Record
from outrider_learning.storage.files import StoreFiles

Whose = Literal["ours", "theirs", "anyone's"]  # by deployment

FORMAT_VERSION = 1
# A writer that is killed leaves a part.
_NAME = re.compile(r"\d{17}(-[0-9a-f]{16}){2}(\.(?P<deployment>\w+))?\.safetensors(\.\w+\.part)?")
_SLACK = 0.05  # of the cap: what a target may write before it lists the shards again
_EXPONENT = 0x7F80  # all set for NaN and infinity


def keep_reply(trace: Trace, rows: slice) -> Trace:
    """Leaves the tokens as they are."""
    kept = {name: getattr(trace, name)[rows] for name in ("top_ids", "top_logprobs", "verdicts")}
    return replace(trace, **kept)


def cut_to_features(trace: Trace) -> Trace:
    assert trace.features is not None
    start, by_layer = trace.features.start, trace.features.by_layer
    end = start + len(next(iter(by_layer.values()))) + 1
    shorter = keep_reply(trace, slice(end - trace.num_prompt_tokens))
    return replace(shorter, tokens=trace.tokens[start:end], features=Features(0, by_layer))


class FeatureStore(StoreFiles):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._selected: dict[str, str] = {}  # the names that `select` saw, by stem

    def write(self, record: Record) -> int:
        """Returns the shard's size."""
        trace = cut_to_features(record.trace)
        assert trace.features is not None
        arrays = {"format": np.array(FORMAT_VERSION), "temperature": np.array(trace.temperature)}
        arrays |= {name: getattr(trace, name) for name in ("tokens", "top_ids", "top_logprobs")}
        content = save(arrays | {f"layer.{layer}": rows for layer, rows in trace.features.by_layer.items()})
        with self._explaining_errors(), self._creating(self._path("features"), self._name(record)) as file:
            return file.write(content)

    def read(self, record: Record) -> Trace | None:
        """None if the shard has gone, is damaged or is of another format: it is one sample among many."""
        with self._explaining_errors(), suppress(FileNotFoundError, SafetensorError, KeyError, ValueError):
            return _unpack(load(self._files.cat_file(self._path("features", self._name(record)))))
        return None

    def select(self, records: Iterable[Record]) -> list[Record]:
        self._selected = {name.partition(".")[0]: name for name in self._list_sizes() if not name.endswith(".part")}
        return [record for record in records if _stem(record) in self._selected]

    def erase(self, purges: Mapping[str, float]) -> None:
        """Each tenant's shards, up to a time."""
        until = {_digest(tenant): seconds for tenant, seconds in purges.items()}
        self._remove_all(name for name in self._list_sizes() if _arrival(name) <= until.get(name.split("-")[1], -1))

    def trim(self) -> None:
        """The oldest go first."""
        room, oldest = self._storage.features_bytes * (1 - _SLACK), time.time() - self._storage.retention_seconds
        sizes = self._list_sizes()
        newest_first = sorted(sizes, reverse=True)
        totals = zip(newest_first, accumulate(map(sizes.__getitem__, newest_first)), strict=True)
        self._remove_all(name for name, total in totals if total > room or _arrival(name) < oldest)

    def holds(self, tenant: str, until: float, whose: Whose = "ours") -> bool:
        names = self._list_sizes(whose)
        return any(name.split("-")[1] == _digest(tenant) and _arrival(name) <= until for name in names)

    def first_arrival(self) -> float:
        return min(map(_arrival, self._list_sizes()), default=0.0)

    def _name(self, record: Record) -> str:
        parts = _stem(record), self._storage.deployment_id, "safetensors"
        return self._selected.get(_stem(record)) or ".".join(filter(None, parts))

    def _list_sizes(self, whose: Whose = "ours") -> dict[str, int]:
        """Nobody else uses the store in the state folder, so what was copied there ages and is purged with the rest."""
        storage, is_private = self._storage, self.location == DEFAULT_STORE
        own = None, *storage.deployment_ids, *storage.former_ids
        return {
            name: entry["size"]
            for name, entry in self._entries(self._path("features")).items()
            if (match := _NAME.fullmatch(name))
            and whose in ("anyone's", "ours" if is_private or match["deployment"] in own else "theirs")
        }

    def _remove_all(self, names: Iterable[str]) -> None:
        for name in names:
            self._remove(self._path("features", name))


class FeatureSink:
    def __init__(self, storage: Storage) -> None:
        self._features = FeatureStore(storage)
        self._slack, self._room = storage.features_bytes * _SLACK, 0.0

    def append(self, records: Sequence[Record]) -> int:
        self._room -= sum(map(self._features.write, records))
        if self._room < 0:
            self._features.trim()
            self._room = self._slack
        return 0

    def close(self) -> None:
        pass


def _unpack(arrays: Mapping[str, np.ndarray]) -> Trace | None:
    tokens, top_ids, top_logprobs = arrays["tokens"], arrays["top_ids"], arrays["top_logprobs"]
    by_layer = {int(key.removeprefix("layer.")): rows for key, rows in arrays.items() if key.startswith("layer.")}
    is_whole = (
        arrays["format"] == FORMAT_VERSION
        and (tokens.ndim, top_ids.ndim, top_ids.shape) == (1, 2, top_logprobs.shape)
        and 1 < len(top_ids) < len(tokens)
        and min(tokens.min(), top_ids.min()) >= 0
        and (top_logprobs <= 0).all()
        and all(rows.dtype == np.int16 and rows.shape[:-1] == (len(tokens) - 1,) for rows in by_layer.values())
        and not any(((rows & _EXPONENT) == _EXPONENT).any() for rows in by_layer.values())
    )
    if not is_whole:
        return None
    verdicts, temperature = np.zeros(len(top_ids), np.uint8), float(arrays["temperature"])
    return Trace(tokens, top_ids, top_logprobs, verdicts, temperature, "", features=Features(0, by_layer))


def _stem(record: Record) -> str:
    return f"{int(record.created * 1e6):017}-{_digest(record.tenant)}-{_digest(record.id)}"


def _arrival(name: str) -> float:
    return int(name.partition("-")[0]) / 1e6


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
