"""Requests' hidden states, which are too large for the query log: one shard per request, in the checkpoint store.

A shard is NAMESPACE/features/ARRIVAL-TENANT-ID.DEPLOYMENT.safetensors, with the arrival in microseconds, and the tenant
and id as digests. Release 7a5ff5d left out the deployment.

Format 1 holds `format`, `temperature`, `tokens`, `top_ids` and `top_logprobs`. For each recorded layer it also holds
`layer.N`: [num_tokens - 1, hidden_size], the bits of bfloat16 as int16, for every token but the last.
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

from outrider.trace import Features, Trace
from outrider_learning.config import DEFAULT_STORE, Storage
from outrider_learning.log.record import Record
from outrider_learning.storage.files import StoreFiles

Owner = Literal["ours", "theirs", "anyone's"]  # which deployment wrote a shard

FORMAT_VERSION = 1
# It also matches the .part file that a killed writer leaves.
_NAME = re.compile(r"\d{17}(-[0-9a-f]{16}){2}(\.(?P<deployment>\w+))?\.safetensors(\.\w+\.part)?")
_SLACK = 0.05  # the fraction of the size limit that a target may write between two trims
_BF16_EXPONENT_MASK = 0x7F80  # all set for NaN and infinity


def keep_reply(trace: Trace, rows: slice) -> Trace:
    """Returns the trace with only these reply positions' logprobs and verdicts. Its tokens are unchanged."""
    kept = {name: getattr(trace, name)[rows] for name in ("top_ids", "top_logprobs", "verdicts")}
    return replace(trace, **kept)


def cut_to_features(trace: Trace) -> Trace:
    """Returns the trace cut to the tokens that have hidden states, and the one token after them."""
    assert trace.features is not None
    start, by_layer = trace.features.start, trace.features.by_layer
    end = start + len(next(iter(by_layer.values()))) + 1
    shorter = keep_reply(trace, slice(end - trace.num_prompt_tokens))
    return replace(shorter, tokens=trace.tokens[start:end], features=Features(0, by_layer))


class FeatureStore(StoreFiles):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._selected: dict[str, str] = {}  # the file names that `select` found, by stem

    def write(self, record: Record) -> int:
        """Writes the record's shard, and returns its size in bytes."""
        trace = cut_to_features(record.trace)
        assert trace.features is not None
        arrays = {"format": np.array(FORMAT_VERSION), "temperature": np.array(trace.temperature)}
        arrays |= {name: getattr(trace, name) for name in ("tokens", "top_ids", "top_logprobs")}
        content = save(arrays | {f"layer.{layer}": rows for layer, rows in trace.features.by_layer.items()})
        with self._translating_errors(), self._creating(self._path("features"), self._name(record)) as file:
            return file.write(content)

    def read(self, record: Record) -> Trace | None:
        """Returns the record's shard, or None if it is gone, damaged or of another format: it is only one sample."""
        with self._translating_errors(), suppress(FileNotFoundError, SafetensorError, KeyError, ValueError):
            return _unpack(load(self._files.cat_file(self._path("features", self._name(record)))))
        return None

    def select(self, records: Iterable[Record]) -> list[Record]:
        """Returns the records whose shards are still stored."""
        self._selected = {name.partition(".")[0]: name for name in self._list_sizes() if not name.endswith(".part")}
        return [record for record in records if _stem(record) in self._selected]

    def erase(self, purges: Mapping[str, float]) -> None:
        """Deletes each tenant's shards up to the time of its purge."""
        until = {_digest(tenant): seconds for tenant, seconds in purges.items()}
        self._remove_all(name for name in self._list_sizes() if _arrival(name) <= until.get(name.split("-")[1], -1))

    def trim(self) -> None:
        """Deletes the oldest shards until the rest are within the limits on size and age."""
        room, oldest = self._storage.features_bytes * (1 - _SLACK), time.time() - self._storage.retention_seconds
        sizes = self._list_sizes()
        newest_first = sorted(sizes, reverse=True)
        totals = zip(newest_first, accumulate(map(sizes.__getitem__, newest_first)), strict=True)
        self._remove_all(name for name, total in totals if total > room or _arrival(name) < oldest)

    def holds(self, tenant: str, until: float, owner: Owner = "ours") -> bool:
        names = self._list_sizes(owner)
        return any(name.split("-")[1] == _digest(tenant) and _arrival(name) <= until for name in names)

    def first_arrival(self) -> float:
        return min(map(_arrival, self._list_sizes()), default=0.0)

    def _name(self, record: Record) -> str:
        parts = _stem(record), self._storage.deployment_id, "safetensors"
        return self._selected.get(_stem(record)) or ".".join(filter(None, parts))

    def _list_sizes(self, owner: Owner = "ours") -> dict[str, int]:
        """Returns shard sizes by name.

        The default store is never shared, so shards copied into it count as ours, for retention and for purges.
        """
        storage, is_private = self._storage, self.location == DEFAULT_STORE
        own = None, *storage.deployment_ids, *storage.former_ids
        return {
            name: entry["size"]
            for name, entry in self._entries(self._path("features")).items()
            if (match := _NAME.fullmatch(name))
            and owner in ("anyone's", "ours" if is_private or match["deployment"] in own else "theirs")
        }

    def _remove_all(self, names: Iterable[str]) -> None:
        for name in names:
            self._remove(self._path("features", name))


class FeatureSink:
    def __init__(self, storage: Storage) -> None:
        self._features = FeatureStore(storage)
        self._slack, self._bytes_until_trim = storage.features_bytes * _SLACK, 0.0

    def append(self, records: Sequence[Record]) -> int:
        self._bytes_until_trim -= sum(map(self._features.write, records))
        if self._bytes_until_trim < 0:
            self._features.trim()
            self._bytes_until_trim = self._slack
        return 0

    def close(self) -> None:
        pass


def _unpack(arrays: Mapping[str, np.ndarray]) -> Trace | None:
    tokens, top_ids, top_logprobs = arrays["tokens"], arrays["top_ids"], arrays["top_logprobs"]
    by_layer = {int(key.removeprefix("layer.")): rows for key, rows in arrays.items() if key.startswith("layer.")}
    is_valid = (
        arrays["format"] == FORMAT_VERSION
        and (tokens.ndim, top_ids.ndim, top_ids.shape) == (1, 2, top_logprobs.shape)
        and 1 < len(top_ids) < len(tokens)
        and min(tokens.min(), top_ids.min()) >= 0
        and (top_logprobs <= 0).all()
        and all(rows.dtype == np.int16 and rows.shape[:-1] == (len(tokens) - 1,) for rows in by_layer.values())
        and not any(((rows & _BF16_EXPONENT_MASK) == _BF16_EXPONENT_MASK).any() for rows in by_layer.values())
    )
    if not is_valid:
        return None
    verdicts, temperature = np.zeros(len(top_ids), np.uint8), float(arrays["temperature"])
    return Trace(tokens, top_ids, top_logprobs, verdicts, temperature, "", features=Features(0, by_layer))


def _stem(record: Record) -> str:
    return f"{int(record.created * 1e6):017}-{_digest(record.tenant)}-{_digest(record.id)}"


def _arrival(name: str) -> float:
    return int(name.partition("-")[0]) / 1e6


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
