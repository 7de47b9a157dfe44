"""What tracing has found out about a model. It imports none of transformers' modules, which take seconds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from outrider.model_files.json_files import StoredTensor
from outrider.models.config import ModelConfig
from outrider.models.decoder import EMBEDDING, OUTPUT_LAYER
from outrider.models.families.base import Family

_FINAL_NORM = "model.norm.weight"
_OUTPUT_WORDS = re.compile("head|out")


@dataclass(frozen=True, kw_only=True)
class ModelTrace:
    """Modules go by their names in transformers' model."""

    hf_config: Any
    config: ModelConfig  # with a layer for each call of attention
    embedding: str
    output_layer: str
    final_norm: str | None
    blocks: frozenset[str]  # the decoder layers
    called: frozenset[str]  # all that text passes through
    buffers: Mapping[str, Tensor]  # those that no checkpoint holds, such as RoPE's frequencies, computed in float32


class TracedFamily(Family):
    """Gives the three tensors that heads learn from the names that Llama has for them. All others keep theirs."""

    model_types = ()

    def __init__(self, trace: ModelTrace, stored: Mapping[str, Sequence[StoredTensor]]) -> None:
        modules = {EMBEDDING: trace.embedding, OUTPUT_LAYER: trace.output_layer, _FINAL_NORM: trace.final_norm}
        self._names = {name: name for name in modules if name in stored}
        for name in [name for name in modules if name not in stored]:
            path, keys = f"{modules[name]}.weight".split("."), stored.keys() - self._names.keys()
            found = [key for key in keys if _count_common_end(key.split("."), path) > 1]
            if not found and name != _FINAL_NORM:  # transformers renames it as it loads
                shape = trace.config.vocab_size, trace.config.hidden_size
                found = [key for key in keys if tuple(stored[key][0].shape) == shape]
                found = [key for key in found if bool(_OUTPUT_WORDS.search(key)) == (name == OUTPUT_LAYER)]
            if found:
                self._names[min((-_count_common_end(key.split("."), path), len(key), key) for key in found)[2]] = name

    def rename_tensor(self, stored_name: str) -> str:
        return self._names.get(stored_name, stored_name)


def _count_common_end(left: list[str], right: list[str]) -> int:
    pairs = list(zip(reversed(left), reversed(right), strict=False))
    return next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs))
