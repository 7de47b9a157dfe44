"""Finds one layer's experts in a checkpoint, which has either a tensor for each expert or one stack of them all."""

from collections.abc import Container, Iterator
from dataclasses import replace

from outrider.models.config import MoeSpec
from outrider.models.linear_weight import LinearWeight
from outrider.models.weights import Expert, WeightSource

_PARTS = ("gate_proj", "up_proj", "down_proj")
_STACKS = ("gate_up_proj", "down_proj")


def name_expert_tensors(stored: Container[str], module: str, spec: MoeSpec) -> Iterator[str]:
    """Those that the checkpoint must have, in its own layout."""
    if is_stacked(stored, module):
        return (f"{module}.{stack}{suffix}" for stack in _STACKS for suffix in ("", "_bias")[: 1 + spec.bias])
    kinds = ("weight", "bias")[: 1 + spec.bias]
    return (f"{module}.{index}.{part}.{kind}" for index in range(spec.num_experts) for part in _PARTS for kind in kinds)


def read_stacked_experts(source: WeightSource, module: str, spec: MoeSpec, hidden_size: int) -> Iterator[Expert]:
    size = spec.intermediate_size

    def read_stack(name: str, out_features: int, in_features: int) -> Iterator[LinearWeight]:
        shape = (in_features, out_features) if spec.is_interleaved else (out_features, in_features)
        stack = source.read(f"{module}.{name}", spec.num_experts, *shape)
        biases = source.read(f"{module}.{name}_bias", spec.num_experts, out_features) if spec.bias else None
        for index, matrix in enumerate(stack.mT if spec.is_interleaved else stack):
            yield LinearWeight.dense(matrix, None if biases is None else biases[index])

    halves = (slice(0, None, 2), slice(1, None, 2)) if spec.is_interleaved else (slice(size), slice(size, None))
    stacks = read_stack("gate_up_proj", 2 * size, hidden_size), read_stack("down_proj", hidden_size, size)
    for both, down in zip(*stacks, strict=True):
        gate, up = (
            replace(both.select_outputs(half), bias=None if both.bias is None else both.bias[half]) for half in halves
        )
        yield Expert(gate, up, down)


def is_stacked(stored: Container[str], module: str) -> bool:
    return any(f"{module}.{stack}" in stored for stack in _STACKS)
