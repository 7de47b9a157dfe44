"""Requests' hidden states, which are too large for the query log: one shard per request, in the checkpoint store.

A shard is NAMESPACE/features/ARRIVAL-TENANT-ID.DEPLOYMENT.safetensors, with the arrival in microseconds, and the tenant
and id as digests. Release 7a5ff5d left out the deployment. The trainer's hold is NAMESPACE/holds/DEPLOYMENT.json.

Format 1 holds `format`, `temperature`, `tokens`, `top_ids` and `top_logprobs`. For each recorded layer it also holds
`layer.N`: [num_tokens - 1, hidden_size], the bits of bfloat16 as int16, for every token but the last.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from outrider.trace import Features, Trace
from outrider_learning.config import DEFAULT_STORE, Storage
from outrider_learning.log.record import Record
from outrider_learning.storage.files import StoreFiles
from outrider_learning.storage.shard_budget import WRITTEN_BETWEEN_TRIMS, Hold, Shard, ShardBudget

Owner = Literal["ours", "theirs", "anyone's"]  # which deployment wrote a shard

FORMAT_VERSION = 1
# It also matches the .part file that a killed writer leaves.
_NAME = re.compile(r"\d{17}(-[0-9a-f]{16}){2}(\.(?P<deployment>\w+))?\.safetensors(\.\w+\.part)?")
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


def shard_id(record_id: str) -> str:
    return _digest(record_id)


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
        self._selected = {name.partition(".")[0]: name for name, _ in self._list_shards() if not name.endswith(".part")}
        return [record for record in records if _stem(record) in self._selected]

    def erase(self, purges: Mapping[str, float]) -> None:
        """Deletes each tenant's shards up to the time of its purge, even those that a task holds."""
        until = {_digest(tenant): seconds for tenant, seconds in purges.items()}
        self._remove_all(shard for shard in self._list_shards() if shard.arrival <= until.get(shard.tenant, -1))

    def trim(self) -> ShardBudget:
        """Deletes shards until the rest are within the limits on size and age, and returns the budget of the rest."""
        budget = self.read_budget()
        self._remove_all(excess := set(budget.find_excess(time.time() - self._storage.retention_seconds)))
        return replace(budget, shards=[shard for shard in budget.shards if shard not in excess])

    def read_budget(self) -> ShardBudget:
        shards = sorted(self._list_shards(), reverse=True)
        return ShardBudget(shards, self._read_hold() if shards else Hold(), self._storage.features_bytes)

    def hold(self, ids: frozenset[str], expires: float, used_until: float) -> None:
        """Replaces the hold. `used_until` never goes back, since a trainer that has just started does not know it."""
        hold = Hold(ids=ids, expires=expires, used_until=max(used_until, self._read_hold().used_until))
        self._write_json(self._path("holds"), self._hold_name, hold)

    def holds(self, tenant: str, until: float, owner: Owner = "ours") -> bool:
        return any(shard.tenant == _digest(tenant) and shard.arrival <= until for shard in self._list_shards(owner))

    def first_arrival(self) -> float:
        return min((shard.arrival for shard in self._list_shards()), default=0.0)

    @property
    def _hold_name(self) -> str:
        return f"{self._storage.deployment_id or 'default'}.json"

    def _read_hold(self) -> Hold:
        """A hold that is damaged or unreadable counts as none, because it must not stop retention."""
        with self._translating_errors(), suppress(OSError, ValidationError):
            return Hold.model_validate_json(self._files.cat_file(self._path("holds", self._hold_name)))
        return Hold()

    def _name(self, record: Record) -> str:
        parts = _stem(record), self._storage.deployment_id, "safetensors"
        return self._selected.get(_stem(record)) or ".".join(filter(None, parts))

    def _list_shards(self, owner: Owner = "ours") -> list[Shard]:
        """The default store is never shared, so shards copied into it count as ours, for retention and for purges."""
        storage, is_private = self._storage, self.location == DEFAULT_STORE
        own = None, *storage.deployment_ids, *storage.former_ids
        return [
            Shard(name, entry["size"])
            for name, entry in self._entries(self._path("features")).items()
            if (match := _NAME.fullmatch(name))
            and owner in ("anyone's", "ours" if is_private or match["deployment"] in own else "theirs")
        ]

    def _remove_all(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            self._remove(self._path("features", shard.name))


class FeatureSink:
    def __init__(self, storage: Storage, on_trim: Callable[[bool], None] = lambda is_full: None) -> None:
        """`on_trim` is told whether the store is full."""
        self._features = FeatureStore(storage)
        self._on_trim = on_trim
        self._allowance, self._bytes_until_trim = storage.features_bytes * WRITTEN_BETWEEN_TRIMS, 0.0
        self._is_full = False

    def append(self, records: Sequence[Record]) -> int:
        for record in records:
            self._bytes_until_trim -= self._features.write(record)
            # A full store gets few writes, and each batch of them must find out whether it has room again.
            if self._bytes_until_trim < 0 or (self._is_full and record is records[-1]):
                self._is_full, self._bytes_until_trim = self._features.trim().is_full, self._allowance
                self._on_trim(self._is_full)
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
    return f"{int(record.created * 1e6):017}-{_digest(record.tenant)}-{shard_id(record.id)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
