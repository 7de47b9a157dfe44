"""A model's files: its config, and its tensors read one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch.nn.functional import pad

from outrider.errors import StartupError, first_line
from outrider.hub import fetch_model, weight_files
from outrider.models.config import read_config
from outrider.models.sharding import WHOLE, Shard

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class TensorFiles:
    def __init__(self, name: str | Path, *, require_finite: bool = False, shard: Shard = WHOLE) -> None:
        self.shard = shard
        self.name = str(name)
        self._require_finite = require_finite
        self.folder = fetch_model(name)
        self.num_parameters = 0
        self._files: dict[str, Path] = {}
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for path in weight_files(self.folder):
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a mapping)
                    header = file.get_slice(key)
                    self._files[key] = path
                    self._headers[key] = (tuple(header.get_shape()), header.get_dtype())
                    self.num_parameters += prod(header.get_shape())

    def read(self, key: str, *shape: int, split: int | None = None) -> torch.Tensor:
        """Of a tensor that ranks share along the axis `split`, only this rank's part is read."""
        self._check(key, shape)
        with _open(self._files[key]) as file:
            if split is None or self.shard.size == 1:
                tensor: torch.Tensor = file.get_tensor(key)
            else:
                piece, padding = self.shard.piece(shape[split])
                tensor = file.get_slice(key)[(slice(None),) * split + (piece,)]
                tensor = pad(tensor, (0, 0) * (len(shape) - 1 - split) + (0, padding))
        if self._require_finite and not tensor.sum(dtype=torch.float32).isfinite():
            raise StartupError(f"{self.name}: {key} holds NaN or infinity")
        return tensor

    def read_integers(self, key: str, length: int) -> torch.Tensor:
        if self._find(key, (length,)) not in ("I32", "I64"):
            raise StartupError(f"{self.name}: {key} must hold integers of 32 or 64 bits")
        with _open(self._files[key]) as file:
            tensor: torch.Tensor = file.get_tensor(key)
        return tensor.long()

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def _find(self, key: str, shape: tuple[int, ...]) -> str:
        if key not in self._headers:
            raise StartupError(f"{self.name} has no tensor {key}")
        found_shape, dtype = self._headers[key]
        if found_shape != shape:
            raise StartupError(f"{self.name}: {key} has shape {found_shape}, but config.json implies {shape}")
        return dtype

    def _check(self, key: str, shape: tuple[int, ...]) -> torch.dtype:
        if (dtype := self._find(key, shape)) not in FLOAT_TYPES:
            raise StartupError(f"{self.name}: {key} is stored as {dtype}; supported are {', '.join(FLOAT_TYPES)}")
        return FLOAT_TYPES[dtype]


class Checkpoint(TensorFiles):
    def __init__(self, name: str | Path, *, require_finite: bool = False, shard: Shard = WHOLE) -> None:
        self.config = read_config(fetch_model(name))
        super().__init__(name, require_finite=require_finite, shard=shard)
        # As in transformers, an output layer that is stored wins over a config that ties it.
        self.shares_embedding = self.config.ties_embeddings and "lm_head.weight" not in self._files
        self.dtype = self._check("model.embed_tokens.weight", (self.config.vocab_size, self.config.hidden_size))

    def read_embedding(self) -> torch.Tensor:
        return self.read("model.embed_tokens.weight", self.config.vocab_size, self.config.hidden_size)

    def read_output_layer(self) -> torch.Tensor:
        if self.shares_embedding:
            return self.read_embedding()
        return self.read("lm_head.weight", self.config.vocab_size, self.config.hidden_size)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
