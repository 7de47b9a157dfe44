"""A head's tensors, by their names in the original EAGLE-3 layout, whichever layout they are stored in."""

import re
from math import prod
from pathlib import Path

import torch

from outrider.errors import StartupError
from outrider.models.config import ModelConfig
from outrider.models.dummy_weights import RandomWeights
from outrider.models.tensor_files import TensorFiles
from outrider.models.weights import WeightSource
from outrider.speculative.heads.config import HeadConfig, read_head_config

EMBEDDING_MODULE = "embed_tokens"
EMBEDDING = f"{EMBEDDING_MODULE}.weight"
# Speculators stores the last two for its training alone.
_OPTIONAL = (EMBEDDING, "d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight")


class HeadWeights(WeightSource):
    """A head's shape with random weights, which serve for timing it before it has any."""

    is_random = True
    has_embedding = False  # without one it reads the target's
    num_frozen_parameters = 0  # beside `num_parameters`: they are never trained, and all versions share them

    def __init__(self, head: HeadConfig) -> None:
        self.head = head
        self.config = head.model
        self.num_parameters = sum(map(prod, head.shapes().values()))
        self.num_active_parameters = self.num_parameters  # that the pass of one token reads

    def read(self, key: str, *shape: int, split: int | None = None) -> torch.Tensor:
        return RandomWeights(self.config).read(key, *shape)

    def read_vocabulary(self) -> torch.Tensor:
        """Returns [draft_vocab_size]: the target's token id for each row of the output layer."""
        return torch.arange(self.head.draft_vocab_size)


class HeadCheckpoint(HeadWeights):
    is_random = False

    def __init__(self, folder: Path, target: ModelConfig) -> None:
        super().__init__(read_head_config(folder, target))
        self.folder = folder
        self._files = TensorFiles(folder, require_finite=True)
        self._stored = {original_name(key): key for key in self._files}
        self.has_embedding = EMBEDDING in self._stored
        if self.has_embedding:
            self.num_parameters += self.config.vocab_size * self.config.hidden_size
        if unknown := self._stored.keys() - self.head.shapes().keys() - set(_OPTIONAL):
            raise StartupError(f"{folder} holds {self._stored[min(unknown)]}, which is no part of a supported head")
        if not self.has_embedding and self.config.hidden_size != target.hidden_size:
            raise StartupError(f"{folder} has no {EMBEDDING}, and the target's is of another width")

    def read(self, key: str, *shape: int, split: int | None = None) -> torch.Tensor:
        return self._files.read(self._stored.get(key, key), *shape)

    def read_vocabulary(self) -> torch.Tensor:
        ids = super().read_vocabulary()
        if "d2t" in self._stored or len(ids) != self.config.vocab_size:
            ids += self._files.read_integers(self._stored.get("d2t", "d2t"), len(ids))
        if ids.min() < 0 or ids.max() >= self.config.vocab_size or len(set(ids.tolist())) < len(ids):
            raise StartupError(f"{self.folder}: d2t must hold offsets to distinct tokens of the target")
        return ids


def original_name(key: str) -> str:
    return re.sub(r"^layers\.0\.", "midlayer.", key.removeprefix("model."))
