"""A loader that loads nothing, and collects the names of the tensors that a model asks for."""

from collections.abc import Callable

import torch
from torch import Tensor

from outrider.models.config import LayerSpec, MoeSpec, QueryScaling, RopeSpec
from outrider.models.weights import Loader, Packed, Projections, Rows


class TensorNames(Loader):
    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.expert_modules: dict[str, MoeSpec] = {}  # the names of their tensors depend on the checkpoint
        self.matrices: dict[str, tuple[int, int]] = {}  # the output and input features of each projection's module

    def linear(
        self, out_features: Projections, in_features: int, *, bias: bool = False, split: int | None = None
    ) -> list[Packed]:
        for part, width in out_features.items():
            module, total = (part.module, part.total) if isinstance(part, Rows) else (part, width)
            self.matrices[module] = total, in_features
            self.seen.update(f"{module}.{kind}" for kind in ("weight", "bias")[: 1 + bias])
        return []

    def embedding(self, module: str, vocab_size: int, width: int) -> None:
        self.seen.add(f"{module}.weight")

    def output_layer(self, module: str, vocab_size: int, width: int, *, split: int | None = None) -> list[Packed]:
        return self.linear({module: vocab_size}, width)

    def experts(self, module: str, spec: MoeSpec, hidden_size: int) -> None:
        self.expert_modules[module] = spec

    def floats(
        self, key: str, *shape: int, split: int | None = None, convert: Callable[[Tensor], Tensor] = torch.clone
    ) -> None:
        self.seen.add(key)

    def scalar(self, key: str) -> float:
        self.seen.add(key)
        return 1.0

    def norm(self, module: str, width: int) -> None:
        self.seen.add(f"{module}.weight")

    def head_norms(self, attention_module: str, layer: LayerSpec) -> None:
        self.seen.update(f"{attention_module}.{kind}_norm.weight" for kind in ("qk" if layer.num_new_kv_heads else "q"))

    def rope(self, rope: RopeSpec) -> None:
        return None

    def query_factors(self, scaling: QueryScaling) -> None:
        return None
