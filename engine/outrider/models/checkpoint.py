"""A model's files: its config, and its tensors read one at a time."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch.nn.functional import pad

from outrider.errors import StartupError, first_line
from outrider.model_files.json_files import StoredTensor, read_json
from outrider.model_files.layout import CONFIG, choose_dtype, find_tensors
from outrider.models.config import ModelConfig
from outrider.models.config_reader import read_config
from outrider.models.decoder import EMBEDDING, OUTPUT_LAYER, Decoder
from outrider.models.families.base import registered_families
from outrider.models.hub import fetch_model
from outrider.models.sharding import WHOLE, Shard
from outrider.models.weights import TensorNames, WeightSource

logger = logging.getLogger(__name__)

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_READABLE_TYPES = (*FLOAT_TYPES, "F64")


class TensorFiles:
    """The tensors in a folder's safetensors files. Opening it reads only their headers."""

    def __init__(self, name: str | Path, *, require_finite: bool = False, shard: Shard = WHOLE) -> None:
        self.shard = shard
        self.name = str(name)
        self._require_finite = require_finite
        self.folder = fetch_model(name)
        self._pieces = find_tensors(self.folder)
        self.num_parameters = sum(prod(piece.shape) for pieces in self._pieces.values() for piece in pieces)

    def read(self, key: str, *shape: int, split: int | None = None) -> torch.Tensor:
        """Returns the tensor, which must have this shape. With `split`, only this rank's part of that axis is read."""
        self._check(key, shape)
        tensor = self._take_share(self._map([key])[key], split)
        if tensor.dtype == torch.float64:
            tensor = tensor.float()
        if self._require_finite and not tensor.sum(dtype=torch.float32).isfinite():
            raise StartupError(f"{self.name}: {key} holds NaN or infinity")
        return tensor

    def read_integers(self, key: str, length: int) -> torch.Tensor:
        if self._find(key, (length,)) not in ("I32", "I64"):
            raise StartupError(f"{self.name}: {key} must hold integers of 32 or 64 bits")
        return self._map([key])[key].long()

    def read_all(self) -> dict[str, torch.Tensor]:
        """Every tensor, in the type that it is stored in."""
        return self._map(self._pieces)

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __contains__(self, key: str) -> bool:
        return key in self._pieces

    def _map(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        """The tensors share one mapping of each file, so only the parts of them that are used are ever read."""
        open_file = cache(lambda path: safe_open(path, "pt"))  # a mapping lasts as long as its tensors
        try:
            return {
                key: self._join(key, [open_file(piece.path).get_tensor(piece.name) for piece in self._pieces[key]])
                for key in keys
            }
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read the weights of {self.name}: {first_line(error)}") from error

    def _join(self, key: str, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        pieces = self._pieces[key]
        if sum(tensor.numel() for tensor in tensors) != prod(shape := _measure(pieces)):
            raise StartupError(f"{self.name}: the ranks' pieces of {key} do not add up; a rank's file is missing")
        if len(tensors) == 1:
            return tensors[0]
        whole = tensors[0].new_empty(shape)
        for piece, tensor in zip(pieces, tensors, strict=True):
            whole[tuple(slice(start, start + size) for start, size in _spans(piece))] = tensor
        return whole

    def _take_share(self, tensor: torch.Tensor, split: int | None) -> torch.Tensor:
        if split is None or self.shard.size == 1:
            return tensor
        piece, padding = self.shard.piece(tensor.shape[split])
        return pad(tensor[(slice(None),) * split + (piece,)], (0, 0) * (tensor.ndim - 1 - split) + (0, padding))

    def _find(self, key: str, shape: tuple[int, ...]) -> str:
        if key not in self._pieces:
            raise StartupError(f"{self.name} has no tensor {key}")
        pieces = self._pieces[key]
        if (found := _measure(pieces)) != shape:
            hint = "; a rank's file may be missing" if pieces[0].corner else ""
            raise StartupError(f"{self.name}: {key} has shape {found}, but config.json implies {shape}{hint}")
        return pieces[0].dtype

    def _check(self, key: str, shape: tuple[int, ...]) -> None:
        if key in self._pieces and (dtype := self._pieces[key][0].dtype) not in _READABLE_TYPES:
            raise StartupError(f"{self.name}: {key} is stored as {dtype}; supported are {', '.join(_READABLE_TYPES)}")
        self._find(key, shape)


class Checkpoint(TensorFiles, WeightSource):
    """A whole model. Its tensors go by the names of transformers' causal model, whichever class saved them."""

    def __init__(self, name: str | Path, *, require_finite: bool = False, shard: Shard = WHOLE) -> None:
        self.config = read_config(fetch_model(name))
        family = registered_families()[self.config.model_type]
        super().__init__(name, require_finite=require_finite, shard=shard)
        self.dtype = FLOAT_TYPES[choose_dtype(read_json(self.folder / CONFIG), self._pieces)]
        # A tensor that is stored under the name that it is read by comes last, and so wins.
        stored = sorted(self._pieces.items(), key=lambda item: item[0] == family.rename_tensor(item[0]))
        self._pieces = {used: pieces for key, pieces in stored if (used := family.rename_tensor(key))}
        if self.config.ties_embeddings and EMBEDDING not in self and OUTPUT_LAYER in self:
            self._pieces[EMBEDDING] = self._pieces.pop(OUTPUT_LAYER)
        # As in transformers, an output layer that is stored wins over a config that ties it.
        self.shares_embedding = self.config.ties_embeddings and OUTPUT_LAYER not in self
        self._has_warned = False
        self._check(EMBEDDING, (self.config.vocab_size, self.config.hidden_size))
        if not self.shares_embedding and OUTPUT_LAYER not in self:
            raise StartupError(f"{self.name} has no tensor {OUTPUT_LAYER}, and its tie_word_embeddings is false")
        self._refuse_unread_tensors()

    def read(self, key: str, *shape: int, split: int | None = None) -> torch.Tensor:
        """transformers starts a missing bias at 0 and a missing norm at 1. A missing matrix would be random."""
        if key in self or len(shape) > 1:
            return super().read(key, *shape, split=split)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s has no %s; as in transformers, missing biases are 0 and norms 1", self.name, key)
        return self._take_share(torch.full(shape, float(not key.endswith(".bias")), dtype=self.dtype), split)

    def read_embedding(self) -> torch.Tensor:
        return self.read(EMBEDDING, self.config.vocab_size, self.config.hidden_size)

    def read_output_layer(self) -> torch.Tensor:
        """Returns the [vocab_size, hidden_size] matrix from the last hidden state to logits, multiplier included."""
        name = EMBEDDING if self.shares_embedding else OUTPUT_LAYER
        weight, multiplier = (
            self.read(name, self.config.vocab_size, self.config.hidden_size),
            self.config.logits_multiplier,
        )
        return weight if multiplier == 1 else weight * multiplier

    def _refuse_unread_tensors(self) -> None:
        """Such a tensor is part of a computation that the decoder would leave out, and the logits would be wrong."""
        names = TensorNames()
        Decoder(self.config, names, shares_embedding=self.shares_embedding)
        if unread := self._pieces.keys() - names.seen:
            first = self._pieces[min(unread)][0].name
            others = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
            raise StartupError(f"{self.name} has the tensor {first:.200}{others}, which its {CONFIG} has no use for")


def open_replacement(folder: str | Path, config: ModelConfig) -> Checkpoint:
    """A checkpoint that can replace a draft of this architecture. Reading a tensor of it refuses NaN."""
    checkpoint = Checkpoint(folder, require_finite=True)
    require_same_architecture(folder, checkpoint.config, config)
    return checkpoint


def require_same_architecture(folder: str | Path, found: object, expected: object, name: str = "config") -> None:
    """Compares two configs, and names the innermost field that differs."""
    if found == expected:
        return
    if is_dataclass(found) and is_dataclass(expected):
        for field in (field.name for field in fields(expected) if field.compare):
            require_same_architecture(folder, getattr(found, field), getattr(expected, field), field)
    if isinstance(found, tuple) and isinstance(expected, tuple):
        if len(found) != len(expected):
            name = f"number of {name}"
        for pair in zip(found, expected, strict=False):
            require_same_architecture(folder, *pair, name)
    raise StartupError(f"{folder} does not fit the draft model: its {name} differs")


def _spans(piece: StoredTensor) -> Iterator[tuple[int, int]]:
    return zip(piece.corner or [0] * len(piece.shape), piece.shape, strict=False)


def _measure(pieces: Sequence[StoredTensor]) -> tuple[int, ...]:
    ends = ([start + size for start, size in _spans(piece)] for piece in pieces)
    return tuple(map(max, zip(*ends, strict=False)))
