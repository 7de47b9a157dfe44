"""The keys under a file's architecture. One that would change the maths, and that nothing read, is refused."""

import struct
from collections.abc import Mapping
from typing import TypeVar

from outrider.errors import StartupError
from outrider.model_files.gguf.metadata import Metadata
from outrider.model_files.json_files import StoredTensor

_T = TypeVar("_T", int, float, bool, str)
# Each with the values at which it changes nothing. A feature that has tensors of its own is refused by those.
_NEUTRAL_VALUES: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("expert_count", "pooling_type", "attention.clamp_kqv", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "attention.sliding_window"), (0,)),
    **dict.fromkeys(("rope.scaling.yarn_log_multiplier", "rope.scaling.alpha", "attention.temperature_scale"), (0,)),
    **dict.fromkeys(("attention.shared_kv_layers", "attention.scale", "swiglu_clamp", "swiglu_clamp_exp"), (0,)),
    **dict.fromkeys(("attention.causal", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), (1,)),
    **dict.fromkeys(("expert_weights_norm", "norm_top_k_prob", "rope.scaling.mscale", "ssm.v_head_reordered"), (1,)),
    **dict.fromkeys(("expert_gating_func", "expert_group_count", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
    "hidden_activation": (),
}
_ROTATED_WEIGHTS = "prism.hadamard.version"
_MAX_FLOATS = 1 << 15


class Keys:
    """A key goes by its name without the architecture's. Without a default, it is required."""

    def __init__(self, metadata: Metadata, architecture: str, tensors: Mapping[str, StoredTensor]) -> None:
        self.metadata = metadata
        self.tensors = tensors  # by their GGUF names
        self.read_tensors: set[str] = set()  # those that are settings, and no weights
        self._architecture = architecture
        self._unread = dict(_NEUTRAL_VALUES)

    def name(self, key: str) -> str:
        """The whole name of a key, which from now on counts as read."""
        self._unread.pop(key, None)
        return f"{self._architecture}.{key}"

    def is_list(self, key: str) -> bool:
        return hasattr(self.metadata.values.get(self.name(key)), "shape")

    def find(self, key: str, kind: type[_T]) -> _T | None:
        return self.metadata.find(self.name(key), kind)

    def positive(self, key: str, kind: type[_T], default: _T | None = None, limit: float = 1 << 31) -> _T:
        return self.metadata.positive(self.name(key), kind, default, limit)

    def optional(self, key: str, kind: type[_T], limit: float = 1 << 31) -> _T | None:
        """A positive number, or None for a key that is missing or 0."""
        return self.positive(key, kind, limit=limit) if self.find(key, kind) else None

    def flags(self, key: str, length: int) -> list[bool]:
        return list(map(bool, self.metadata.numbers(self.name(key), length)))

    def size(self, key: str, num_layers: int, default: int | None = None, among: list[int] | None = None) -> int:
        """It may be listed for each layer. Then all layers must agree, or all that it is wanted `among`."""
        if not self.is_list(key):
            return self.positive(key, int, default)
        sizes = self.metadata.numbers(name := self.name(key), num_layers)
        first, *others = {sizes[layer] for layer in among or range(num_layers)}
        if others:
            raise self.metadata.unsupported(f"a {name} that differs between layers")
        return Metadata(self.metadata.path, {name: first}).positive(name, int)

    def floats(self, name: str, count: int) -> list[float]:
        """The positive numbers in a tensor."""
        if (tensor := self.tensors.get(name)) is None:
            raise StartupError(f"{self.metadata.path} has no tensor {name}")
        self.read_tensors.add(name)
        if (tensor.dtype, tensor.shape) == ("F32", (count,)) and count <= _MAX_FLOATS:
            with tensor.path.open("rb") as file:
                file.seek(tensor.start)
                values = list(struct.unpack(f"<{count}f", file.read(4 * count)))
            if all(0 < value < 1e31 for value in values):
                return values
        raise StartupError(f"{tensor.path}: {name} must hold {count} positive numbers in F32")

    def expect(self, key: str, value: float) -> None:
        """Unless it is read later on, the key must be missing or have this value."""
        self._unread[key] = (value,)

    def refuse_unread(self) -> None:
        if _ROTATED_WEIGHTS in self.metadata.values:
            raise self.metadata.unsupported(f"weights in a Hadamard basis ({_ROTATED_WEIGHTS})")
        for key, neutral in self._unread.items():
            stated = self.metadata.values.get(name := f"{self._architecture}.{key}")
            if stated is not None and not (isinstance(stated, int | float) and stated in neutral):
                raise self.metadata.unsupported(
                    f"{name} = {stated!r}" if isinstance(stated, int | float | str) else name
                )
