"""Finds the bytes of each of transformers' tensors. One stored tensor may hold several, or those of all experts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple

from outrider.errors import StartupError
from outrider.model_files.gguf.tensors import EXPERT, Expected
from outrider.model_files.json_files import StoredTensor

# The modules whose output features a converter may have joined, in this order.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@dataclass(frozen=True)
class TensorView(StoredTensor):
    """Has transformers' shape. A part of a stored tensor has that one's name with an index, so names are unique."""

    expected: Expected


class Location(NamedTuple):
    expected: Expected
    stored: StoredTensor
    first_row: int | None = None  # in a fused tensor, or in each of its experts

    def list_views(self) -> Iterator[tuple[str, TensorView]]:
        """Each with its name in transformers."""
        (expected, stored, first_row), is_stack = self, EXPERT in self.expected.key
        count, shape = (expected.shape[0], expected.shape[1:]) if is_stack else (1, expected.shape)
        stride = (stored.end - stored.start) // count
        size = stride * count * prod(shape) // prod(stored.shape)
        first = stored.start + size // shape[0] * (first_row or 0)
        rows = "" if first_row is None else f"[{first_row}:{first_row + shape[0]}]"
        for index, start in enumerate(range(first, first + count * stride, stride)):
            name = f"{stored.name}[{index}]{rows}" if is_stack else stored.name + rows
            view = TensorView(stored.path, name, stored.dtype, shape, start, start + size, None, expected)
            yield expected.key.format(index), view


def locate_tensors(path: Path, listed: Mapping[str, Expected], stored: Mapping[str, StoredTensor]) -> list[Location]:
    """Refuses a tensor that is missing, misshapen or of no use. Both mappings go by GGUF name."""
    locations: dict[str, Location] = {}
    unused = set()
    for name in sorted(stored.keys() - listed.keys()):
        locations |= (parts := _locate_parts(path, name, listed, stored))
        if not parts:
            unused.add(name)
    for name, expected in listed.items():
        if name in stored:
            _check_shape(path, stored[name], expected.shape)
            locations[name] = Location(expected, stored[name])
        elif name not in locations and not expected.is_optional:
            raise StartupError(f"{path} has no tensor {name}")
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise StartupError(f"{path} has the tensor {min(unused)!r:.200}{others}, which its architecture has no use for")
    return [locations[name] for name in listed if name in locations]


def _locate_parts(
    path: Path, name: str, listed: Mapping[str, Expected], stored: Mapping[str, StoredTensor]
) -> dict[str, Location]:
    """Returns none unless the tensor is a fused one that stands in for all its parts."""
    module, _, kind = name.rpartition(".")
    block, _, module = module.rpartition(".")
    parts = [f"{block}.{part}.{kind}" for part in _FUSED.get(module, ())]
    if not parts or any(part in stored or part not in listed for part in parts):
        return {}
    if kind == "bias" and (EXPERT in listed[parts[0]].key or stored[name].dtype != "F32"):
        return {}  # only gpt-oss has experts with biases, and where those are fused, their rows alternate
    shape, locations = list(listed[parts[0]].shape), {}
    shape[axis := int(EXPERT in listed[parts[0]].key)] = 0
    for part in parts:
        locations[part] = Location(listed[part], stored[name], shape[axis])
        shape[axis] += listed[part].shape[axis]
    _check_shape(path, stored[name], tuple(shape))
    return locations


def _check_shape(path: Path, stored: StoredTensor, shape: tuple[int, ...]) -> None:
    """Converters differ in whether they keep an axis of length 1."""
    if [size for size in stored.shape if size != 1] != [size for size in shape if size != 1]:
        raise StartupError(f"{path}: {stored.name} has shape {stored.shape}, but its metadata implies {shape}")
