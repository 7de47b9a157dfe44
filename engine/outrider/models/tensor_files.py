"""The tensors in a folder's safetensors files, read one at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch.nn.functional import pad

from outrider.errors import StartupError, first_line
from outrider.model_files.json_files import StoredTensor
from outrider.model_files.layout import find_tensors
from outrider.models.hub import fetch_model
from outrider.models.sharding import WHOLE, Shard

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
READABLE_TYPES = (*FLOAT_TYPES, "F64")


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
        tensor = self._take_share(self.read_stored(key), split)
        if tensor.dtype == torch.float64:
            tensor = tensor.float()
        self._check_finite(key, tensor)
        return tensor

    def read_integers(self, key: str, length: int) -> torch.Tensor:
        if self._find(key, (length,)) not in ("I32", "I64"):
            raise StartupError(f"{self.name}: {key} must hold integers of 32 or 64 bits")
        return self.read_stored(key).long()

    def describe(self, key: str) -> tuple[str, tuple[int, ...]]:
        """Returns the tensor's type, as safetensors names it, and its shape."""
        if key not in self._pieces:
            raise StartupError(f"{self.name} has no tensor {key:.200}")
        return self._pieces[key][0].dtype, _measure(self._pieces[key])

    def read_stored(self, key: str) -> torch.Tensor:
        """The whole tensor, in the type that it is stored in. Its file stays mapped only as long as it lasts."""
        return self._map([key])[key]

    def read_all(self, but: tuple[str, ...] = ()) -> dict[str, torch.Tensor]:
        """Every tensor but those whose names start so, in the type that it is stored in."""
        return self._map(key for key in self._pieces if not key.startswith(but))

    def read_by_stored_name(self) -> dict[str, torch.Tensor]:
        """As `read_all`, by the names in the files, for a caller that checks the shapes itself."""
        tensors = self.read_all()
        for key, tensor in tensors.items():
            if tensor.is_floating_point() or key.endswith(".weight"):
                self._check(key, tuple(tensor.shape))
                self._check_finite(key, tensor)
        return {self._pieces[key][0].name: tensor for key, tensor in tensors.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __contains__(self, key: object) -> bool:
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
        dtype, found = self.describe(key)
        if found != shape:
            hint = "; a rank's file may be missing" if self._pieces[key][0].corner else ""
            raise StartupError(f"{self.name}: {key} has shape {found}, but config.json implies {shape}{hint}")
        return dtype

    def _check_finite(self, key: str, tensor: torch.Tensor) -> None:
        if self._require_finite and not tensor.sum(dtype=torch.float32).isfinite():
            raise StartupError(f"{self.name}: {key} holds NaN or infinity")

    def _check(self, key: str, shape: tuple[int, ...]) -> None:
        if key in self._pieces and (dtype := self._pieces[key][0].dtype) not in READABLE_TYPES:
            raise StartupError(f"{self.name}: {key} is stored as {dtype}; supported are {', '.join(READABLE_TYPES)}")
        self._find(key, shape)


def _spans(piece: StoredTensor) -> Iterator[tuple[int, int]]:
    return zip(piece.corner or [0] * len(piece.shape), piece.shape, strict=False)


def _measure(pieces: Sequence[StoredTensor]) -> tuple[int, ...]:
    ends = ([start + size for start, size in _spans(piece)] for piece in pieces)
    return tuple(map(max, zip(*ends, strict=False)))
