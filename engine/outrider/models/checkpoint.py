"""A model's files: its config, and its tensors read one at a time."""

import copy
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from math import prod
from pathlib import Path
from typing import Protocol, Self

import torch

from outrider.errors import StartupError
from outrider.model_files.gguf.model import is_gguf, open_gguf
from outrider.model_files.layout import CONFIG, choose_dtype, read_stated_config
from outrider.models.config import ModelConfig, MoeSpec
from outrider.models.config_reader import read_config, read_trace
from outrider.models.decoder import EMBEDDING, OUTPUT_LAYER, Decoder
from outrider.models.experts import is_stacked, name_expert_tensors, read_stacked_experts
from outrider.models.fallback.trace import TracedFamily
from outrider.models.families.base import find_family
from outrider.models.gguf.tensors import GgufTensor
from outrider.models.hub import fetch_model
from outrider.models.linear_weight import LinearWeight
from outrider.models.quantized.matrices import find_needless_tensors, find_quantized_matrices
from outrider.models.sharding import WHOLE, Shard
from outrider.models.tensor_files import FLOAT_TYPES, TensorFiles
from outrider.models.tensor_names import TensorNames
from outrider.models.weight_format import MatrixHeader, WeightFormat
from outrider.models.weights import Expert, WeightSource

logger = logging.getLogger(__name__)


class QuantizedMatrix(Protocol):
    """One module's matrix, in any file format."""

    @property
    def header(self) -> MatrixHeader: ...

    @property
    def tensor_names(self) -> Collection[str]:
        """The stored tensors that it is made of."""

    def read(self) -> LinearWeight:
        """The whole matrix."""


class Checkpoint(TensorFiles, WeightSource):
    """A whole model. Its tensors go by the names of transformers' causal model, whichever class saved them.

    A quantized matrix counts as one tensor, MODULE.weight, which reads as its dequantized values.
    """

    def __init__(self, name: str | Path, *, require_finite: bool = False, shard: Shard = WHOLE) -> None:
        self.config = read_config(fetch_model(name))
        super().__init__(name, require_finite=require_finite, shard=shard)
        self.dtype = FLOAT_TYPES[choose_dtype(self.folder, self._pieces)]
        # Both go by the name that a tensor's piece has, which no renaming changes.
        self._quantized: dict[str, QuantizedMatrix] = {}
        self._gguf_tensors: dict[str, GgufTensor] = {}
        if is_gguf(self.folder):
            self._open_gguf()
        else:  # The readers get their own view of the files, in which each stored tensor stays as it is.
            self._add_quantized(find_quantized_matrices(read_stated_config(self.folder), TensorFiles(self.folder)))
        family = find_family(self.config.model_type) or TracedFamily(read_trace(self.folder), self._pieces)
        # A tensor that is stored under the name that it is read by comes last, and so wins.
        stored = sorted(self._pieces.items(), key=lambda item: item[0] == family.rename_tensor(item[0]))
        self._pieces = {used: pieces for key, pieces in stored if (used := family.rename_tensor(key))}
        self._left_out = {key: self._pieces.pop(key) for key in list(self) if family.is_needless(key, self.config)}
        self.num_parameters = sum(prod(piece.shape) for pieces in self._pieces.values() for piece in pieces)
        if self.config.ties_embeddings and EMBEDDING not in self and OUTPUT_LAYER in self:
            self._pieces[EMBEDDING] = self._pieces.pop(OUTPUT_LAYER)
        # As in transformers, an output layer that is stored wins over a config that ties it.
        self.shares_embedding = self.config.ties_embeddings and OUTPUT_LAYER not in self
        self._has_warned = False
        self._check(EMBEDDING, (self.config.vocab_size, self.config.hidden_size))
        if not self.shares_embedding and OUTPUT_LAYER not in self:
            raise StartupError(f"{self.name} has no tensor {OUTPUT_LAYER}, and its tie_word_embeddings is false")
        if not self.config.transformers_class:  # transformers says what it lacks or leaves unread, as it loads
            self._refuse_unread_tensors()

    def read(self, key: str, *shape: int, split: int | None = None) -> torch.Tensor:
        """transformers starts a missing bias at 0 and a missing norm at 1. A missing matrix would be random."""
        if key in self or len(shape) > 1 or not key.endswith((".bias", "norm.weight")):
            return super().read(key, *shape, split=split)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s has no %s; as in transformers, missing biases are 0 and norms 1", self.name, key)
        value = 0.0 if key.endswith(".bias") else 1 - self.config.norm_offset * (".linear_attn." not in key)
        return self._take_share(torch.full(shape, value, dtype=self.dtype), split)

    def read_linear(self, module: str, out_features: int, in_features: int, split: int | None) -> LinearWeight:
        if (matrix := self._find_quantized(key := f"{module}.weight")) is None:
            return super().read_linear(module, out_features, in_features, split)
        self._check(key, (out_features, in_features))
        weight = matrix.read()
        if self._require_finite:
            parts = (weight.data, weight.scales, weight.block_scales, weight.block_mins)
            if not all(
                part.float().isfinite().all() for part in parts if part is not None and part.is_floating_point()
            ):
                raise StartupError(f"{self.name}: {key} holds NaN or infinity")
        return self.shard.narrow_weight(weight, split)

    def read_experts(self, module: str, spec: MoeSpec, hidden_size: int) -> Iterator[Expert]:
        if is_stacked(self, module):
            return read_stacked_experts(self, module, spec, hidden_size)
        return super().read_experts(module, spec, hidden_size)

    @property
    def matrices(self) -> dict[str, MatrixHeader]:
        """By module, with the embedding's."""
        headers = {}
        for key in self:
            if matrix := self._find_quantized(key):
                headers[key.removesuffix(".weight")] = matrix.header
            elif len(shape := self.describe(key)[1]) == 2:
                headers[key.removesuffix(".weight")] = MatrixHeader(shape[0], shape[1], WeightFormat.DENSE)
        return headers

    def select_left_out(self, prefix: str) -> Self:
        """A view of the tensors that have this prefix and are no part of the decoder."""
        view = copy.copy(self)
        view._pieces = {key: pieces for key, pieces in self._left_out.items() if key.startswith(prefix)}
        return view

    def read_embedding(self) -> torch.Tensor:
        return self._read_token_matrix(EMBEDDING)

    def read_output_layer(self) -> torch.Tensor:
        """Returns the [vocab_size, hidden_size] matrix from the last hidden state to logits, multiplier included."""
        weight = self._read_token_matrix(EMBEDDING if self.shares_embedding else OUTPUT_LAYER)
        return weight if self.config.logits_multiplier == 1 else weight * self.config.logits_multiplier

    def _read_token_matrix(self, key: str) -> torch.Tensor:
        """These are the largest matrices, so a quantized one comes in the model's dtype and not in float32."""
        if matrix := self._find_quantized(key):
            self._check(key, (self.config.vocab_size, self.config.hidden_size))
            return matrix.read().dequantize(self.dtype).data.to(self.dtype)
        return self.read(key, self.config.vocab_size, self.config.hidden_size)

    def _open_gguf(self) -> None:
        model, matrices = open_gguf(self.folder), {}
        for key, stored in model.tensors.items():
            if (tensor := GgufTensor(model, stored)).is_quantized_matrix:
                matrices[key.removesuffix(".weight")] = tensor
            else:
                tensor.check_written()
                self._gguf_tensors[stored.name] = tensor
                self._pieces[key] = [stored if stored.dtype in FLOAT_TYPES else replace(stored, dtype="F32")]
        self._add_quantized(matrices)

    def _add_quantized(self, matrices: Mapping[str, QuantizedMatrix]) -> None:
        """Replaces the stored tensors of each module's matrix with one entry of the matrix's own shape."""
        keys = {pieces[0].name: key for key, pieces in self._pieces.items()}
        for module, matrix in matrices.items():
            first, *_ = [self._pieces.pop(keys[name])[0] for name in matrix.tensor_names]
            self._pieces[f"{module}.weight"] = [replace(first, dtype="F32", shape=matrix.header[:2], corner=None)]
            self._quantized[first.name] = matrix

    def _find_quantized(self, key: str) -> QuantizedMatrix | None:
        return self._quantized.get(self._pieces[key][0].name) if key in self else None

    def _map(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        tensors, mapped = {}, []
        for key in keys:
            if matrix := self._find_quantized(key):
                tensors[key] = matrix.read().dequantize().data
            elif tensor := self._gguf_tensors.get(self._pieces[key][0].name):
                tensors[key] = tensor.read_floats()
            else:
                mapped.append(key)
        return tensors | super()._map(mapped)

    def _refuse_unread_tensors(self) -> None:
        """Such a tensor is part of a computation that the decoder would leave out, and the logits would be wrong."""
        names = TensorNames()
        Decoder(self.config, names, shares_embedding=self.shares_embedding)
        for module, spec in names.expert_modules.items():
            for key in name_expert_tensors(self, module, spec):
                self.describe(key)  # a missing expert is named before any weight is read
                names.seen.add(key)
        quantized = {module for module, header in self.matrices.items() if header.quantized_as}
        for key in find_needless_tensors(self._pieces.keys() - names.seen, self, quantized):
            del self._pieces[key]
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
