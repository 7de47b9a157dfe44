"""A model's files: its config, and its tensors read one at a time."""

import logging
from dataclasses import fields, is_dataclass
from pathlib import Path

import torch

from outrider.errors import StartupError
from outrider.model_files.json_files import read_json
from outrider.model_files.layout import CONFIG, choose_dtype
from outrider.models.config import ModelConfig
from outrider.models.config_reader import read_config
from outrider.models.decoder import EMBEDDING, OUTPUT_LAYER, Decoder
from outrider.models.families.base import registered_families
from outrider.models.hub import fetch_model
from outrider.models.sharding import WHOLE, Shard
from outrider.models.tensor_files import FLOAT_TYPES, TensorFiles
from outrider.models.weight_format import MatrixHeader, WeightFormat
from outrider.models.weights import TensorNames, WeightSource

logger = logging.getLogger(__name__)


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

    @property
    def matrices(self) -> dict[str, MatrixHeader]:
        """By module, with the embedding's."""
        shapes = {key.removesuffix(".weight"): pieces[0].shape for key, pieces in self._pieces.items()}
        return {key: MatrixHeader(*shape, WeightFormat.DENSE) for key, shape in shapes.items() if len(shape) == 2}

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
