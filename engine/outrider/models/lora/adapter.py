"""Opens an adapter, and checks that it is one for this model. It reads none of the model's layers."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from outrider.errors import StartupError
from outrider.model_files.json_files import StoredTensor, list_tensors
from outrider.model_files.layout import ADAPTER_CONFIG
from outrider.model_files.lora_config import LoraConfig
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import EMBEDDING, OUTPUT_LAYER, OUTPUT_MODULE, Decoder
from outrider.models.families.base import find_family
from outrider.models.lora.hub import ADAPTER_WEIGHTS, fetch_adapter, naming_adapter
from outrider.models.tensor_files import READABLE_TYPES
from outrider.models.tensor_names import TensorNames

# PEFT's prefix, and what torch.compile, activation checkpointing and FSDP leave in a name.
_WRAPPERS = re.compile(r"base_model\.model\.|_orig_mod\.|_(checkpoint|fsdp)_wrapped_module\.")
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.[^.]+)?\.weight")  # some trainers leave the adapter's own name in
_LAYER = re.compile(r"(?<=\blayers\.)\d{1,6}(?=\.)")
# How far a saved copy of a token's row may lie from the model's, relative to its length.
_ROUNDING_ERROR, _QUANTIZATION_ERROR = 0.01, 0.5
_ROWS_AT_ONCE = 4096


class Factors(NamedTuple):
    """A module's output gains scale * B A x. The first two are the names of stored tensors."""

    a: str
    b: str
    scale: float


@dataclass(frozen=True)
class Adapter:
    """It holds no tensors, so ranks can be sent it."""

    name: str
    file: Path
    modules: Mapping[str, Factors]  # by the name that the decoder has for each
    num_parameters: int
    digest: bytes  # of its name, its weights and its scales


def open_adapters(sources: Mapping[str, str | Path], model: Checkpoint) -> list[Adapter]:
    adapters = []
    for name, source in sources.items():
        with naming_adapter(name):
            adapters.append(_AdapterReader(fetch_adapter(source), model).read(name))
    return adapters


def count_adapter_bytes(adapters: Iterable[Adapter], dtype: torch.dtype) -> int:
    """A bound for one rank, which holds one factor of each pair whole and a share of the other."""
    return dtype.itemsize * sum(adapter.num_parameters for adapter in adapters)


class _AdapterReader:
    def __init__(self, folder: Path, model: Checkpoint) -> None:
        self._config, self._file, self._model = LoraConfig(folder / ADAPTER_CONFIG), folder / ADAPTER_WEIGHTS, model
        if (family := find_family(model.config.model_type)) is None:
            raise StartupError(f"{model.name} runs through transformers' modules, which take no adapters here")
        self._family = family
        names = TensorNames()
        Decoder(model.config, names, shares_embedding=False)
        self._shapes = names.matrices

    def read(self, name: str) -> Adapter:
        pairs, copies = self._sort_tensors()
        modules: dict[str, Factors] = {}
        for trained, pair in sorted(pairs.items()):
            if (module := self._rename(trained)) in modules:
                raise StartupError(f"it adapts {module} twice")
            modules[module] = self._check_pair(trained, module, pair)
        self._check_later_layers(list(pairs))
        digest, num_parameters = hashlib.sha256(repr(name).encode()), 0
        with safe_open(self._file, "pt") as weights:
            for module, (a, b, scale) in sorted(modules.items()):
                for key in (a, b):
                    if not (tensor := weights.get_tensor(key).float()).isfinite().all():
                        raise StartupError(f"{key} holds NaN or infinity")
                    digest.update(repr((module, scale, tuple(tensor.shape))).encode() + tensor.numpy().tobytes())
                    num_parameters += tensor.numel()
            for key, own in copies.items():
                self._check_copy(key, weights.get_tensor(key), own)
        return Adapter(name, self._file, modules, num_parameters, digest.digest())

    def _sort_tensors(self) -> tuple[dict[str, dict[str, StoredTensor]], dict[str, str]]:
        """Returns A and B by the module's name in training, and the model's names of the tensors that it repeats."""
        pairs: dict[str, dict[str, StoredTensor]] = {}
        copies: dict[str, str] = {}
        for tensor in list_tensors(self._file):
            if not tensor.name.isprintable() or len(tensor.name) > 300:
                raise StartupError(f"it has the tensor {tensor.name!r:.100}, which no model has a use for")
            trained = _WRAPPERS.sub("", tensor.name).replace(".base_layer.", ".")
            own = self._family.rename_tensor(trained)
            if own is None or self._family.is_needless(own, self._model.config):
                continue  # such as a vision encoder's, which text never passes through
            if tensor.dtype not in READABLE_TYPES:
                raise StartupError(
                    f"{tensor.name} is stored as {tensor.dtype}; supported are {', '.join(READABLE_TYPES)}"
                )
            if ".experts." in own or ".lora_embedding_" in own:
                kind = "experts" if ".experts." in own else "embeddings"
                raise StartupError(f"it has the tensor {tensor.name}, but adapters of {kind} are not supported")
            if own in (EMBEDDING, OUTPUT_LAYER):
                copies[tensor.name] = own
            elif not (found := _FACTOR.fullmatch(trained)):
                raise StartupError(
                    f"it has the tensor {tensor.name}, but only lora_A and lora_B matrices are supported"
                )
            elif pairs.setdefault(found[1], {}).setdefault(found[2], tensor) is not tensor:
                raise StartupError(f"it adapts {found[1]} twice")
        if not pairs:
            raise StartupError(f"{self._file} adapts nothing in a text decoder")
        return pairs, copies

    def _rename(self, trained: str) -> str:
        return str(self._family.rename_tensor(f"{trained}.weight")).removesuffix(".weight")

    def _check_pair(self, trained: str, module: str, pair: Mapping[str, StoredTensor]) -> Factors:
        if module not in self._shapes:
            num_layers, layer = self._model.config.num_layers, _LAYER.search(module)
            lack = f"has only {num_layers} layers" if layer and int(layer[0]) >= num_layers else "has no such matrix"
            raise StartupError(f"it is for another model: it adapts {trained}, and {self._model.name} {lack}")
        if missing := {"A", "B"} - pair.keys():
            raise StartupError(f"it has no lora_{min(missing)} for {trained}")
        (out_features, in_features), rank = self._shapes[module], self._config.rank(trained)
        a, b = pair["A"].shape, pair["B"].shape
        if (a[1:], b[:-1]) != ((in_features,), (out_features,)):
            shapes = f"A {a!s:.60} and B {b!s:.60}, and in {self._model.name} it is {out_features} by {in_features}"
            raise StartupError(f"it is for another model: {trained} has {shapes}")
        if (a[0], b[1]) != (rank, rank):
            raise StartupError(f"{trained} has A {a} and B {b}, but {ADAPTER_CONFIG} gives it the rank {rank}")
        return Factors(pair["A"].name, pair["B"].name, self._config.scale(trained))

    def _check_later_layers(self, trained: list[str]) -> None:
        """An adapter for a model of the same width and fewer layers fits every matrix that it names."""
        layers = [int(found[0]) for name in trained if (found := _LAYER.search(name))]
        for layer in range(max(layers) + 1, self._model.config.num_layers) if layers else ():
            for name in sorted({_LAYER.sub(str(layer), name) for name in trained} - set(trained)):
                if self._rename(name) in self._shapes and self._config.targets(name, layer):
                    counts = f"{max(layers) + 1} layers, and {self._model.name} has {self._model.config.num_layers}"
                    raise StartupError(f"it is for another model: it covers {counts}")

    def _check_copy(self, key: str, saved: Tensor, own: str) -> None:
        """PEFT saves the whole output layer beside an adapter of it, and both matrices if the vocabulary has grown."""
        model = self._model
        own = EMBEDDING if model.shares_embedding else own
        vocab_size, width = shape = self._shapes[OUTPUT_MODULE]
        if saved.shape != shape:
            raise StartupError(f"{key} is {tuple(saved.shape)!s:.60}, not {shape}; another vocabulary is not supported")
        is_quantized = model.matrices[module := own.removesuffix(".weight")].quantized_as
        tolerance = _QUANTIZATION_ERROR if is_quantized else _ROUNDING_ERROR
        matrix = model.read_linear(module, vocab_size, width, None)
        for start in range(0, len(saved), _ROWS_AT_ONCE):
            rows = slice(start, min(start + _ROWS_AT_ONCE, len(saved)))
            expected = matrix.select_outputs(rows).dequantize().data.float()
            errors, lengths = (torch.linalg.vector_norm(each, dim=1) for each in (saved[rows] - expected, expected))
            if not (errors <= tolerance * (lengths + 0.01 * lengths.mean())).all():
                raise StartupError(f"{key} differs from that of {model.name}, and trained embeddings are not supported")
