"""Finds one layer's experts in a checkpoint, which has either a tensor for each expert or one stack of them all."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace

from outrider.models.config import MoeSpec
from outrider.models.linear_weight import LinearWeight
from outrider.models.weights import Expert, WeightSource

_STACKS = ("gate_up_proj", "down_proj")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # of a layer or an expert

# From a stack's name and its shape in floats to its matrices, if it is quantized.
ReadQuantized = Callable[[str, tuple[int, ...]], Iterator[LinearWeight] | None]


def find_expert_shapes(
    stored: Container[str], module: str, spec: MoeSpec, hidden_size: int
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The tensors that the checkpoint must have, in its own layout."""
    size = spec.intermediate_size
    if is_stacked(stored, module):
        for name, shape in zip(_STACKS, ((2 * size, hidden_size), (hidden_size, size)), strict=True):
            yield f"{module}.{name}", shape_stack(spec.num_experts, *shape, is_interleaved=spec.is_interleaved)
            if spec.bias:
                yield f"{module}.{name}_bias", (spec.num_experts, shape[0])
        return
    shapes = {"gate": (size, hidden_size), "up": (size, hidden_size), "down": (hidden_size, size)}
    for index in range(spec.num_experts):
        for name, shape in shapes.items():
            yield f"{module}.{index}.{name}_proj.weight", shape
            if spec.bias:
                yield f"{module}.{index}.{name}_proj.bias", shape[:1]


def name_expert_tensors(stored: Container[str], module: str, spec: MoeSpec) -> Iterator[str]:
    return (name for name, _ in find_expert_shapes(stored, module, spec, 0))


def name_as_stored(missing: str, stored_names: Mapping[str, str]) -> str:
    """What the files would call a tensor, going by the same tensor of another expert or layer."""
    kind, numbers = _NUMBER.sub("", missing), _NUMBER.findall(missing)
    other = next((name for key, name in stored_names.items() if _NUMBER.sub("", key) == kind), missing)
    return _NUMBER.sub(lambda found: numbers.pop(0) if numbers else found[0], other)


def shape_stack(num_experts: int, out_features: int, in_features: int, *, is_interleaved: bool) -> tuple[int, ...]:
    """As transformers has it in floats. Applied to its own result, it gives its arguments back."""
    return (num_experts, in_features, out_features) if is_interleaved else (num_experts, out_features, in_features)


def read_stacked_experts(
    source: WeightSource, read_quantized: ReadQuantized, module: str, spec: MoeSpec, hidden_size: int
) -> Iterator[Expert]:
    size = spec.intermediate_size

    def read_stack(name: str, out_features: int, in_features: int) -> Iterator[LinearWeight]:
        key = f"{module}.{name}"
        shape = shape_stack(spec.num_experts, out_features, in_features, is_interleaved=spec.is_interleaved)
        if (matrices := read_quantized(key, shape)) is None:
            stack = source.read(key, *shape)
            matrices = map(LinearWeight.dense, stack.mT if spec.is_interleaved else stack)
        biases = source.read(f"{key}_bias", spec.num_experts, out_features) if spec.bias else None
        for index, matrix in enumerate(matrices):
            yield replace(matrix, bias=None if biases is None else biases[index])

    halves = (slice(0, None, 2), slice(1, None, 2)) if spec.is_interleaved else (slice(size), slice(size, None))
    stacks = read_stack("gate_up_proj", 2 * size, hidden_size), read_stack("down_proj", hidden_size, size)
    for both, down in zip(*stacks, strict=True):
        gate, up = (
            replace(both.select_outputs(half), bias=None if both.bias is None else both.bias[half]) for half in halves
        )
        yield Expert(gate, up, down)


def is_stacked(stored: Container[str], module: str) -> bool:
    return any(f"{module}.{stack}" in stored for stack in _STACKS)


def is_stack(key: str) -> bool:
    return key.endswith(tuple(f".experts.{stack}" for stack in _STACKS))
