"""A layer's experts on the device. It does not import Triton."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.kernels.cuda.quantized.layout import Layout, cut_into_tiles
from outrider.kernels.reference.packing import TorchPacker
from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import WeightFormat


class StackKind(NamedTuple):
    """What the matrices of one stack have in common."""

    layout: Layout | None  # None for dense ones
    in_features: int
    out_features: int
    first_column: int  # where their products go in the output's rows
    num_tiles: int = 0  # of each quantized matrix
    has_order: bool = False


class ExpertStack(NamedTuple):
    """One projection of several experts, which takes one launch."""

    kind: StackKind
    members: Tensor  # the experts' numbers, in int32
    matrices: Tensor  # dense: [members * out_features, in_features]. Otherwise, as the next three: `Tiles`, end to end
    high_bits: Tensor | None
    headers: Tensor | None
    input_order: Tensor | None
    bias: Tensor | None  # [members * out_features]


class StackedExperts(NamedTuple):
    """Each list has one stack, unless the experts, or the gate and up projections, differ in format."""

    gate_up: list[ExpertStack]
    down: list[ExpertStack]
    intermediate_size: int  # this rank's


class _Member(NamedTuple):
    expert: int
    pieces: Sequence[Sequence[Tensor | None]]  # each has the tensors of an ExpertStack, from `matrices` on


class StackBuilder:
    """Collects one layer's matrices in the form that they will have on the device."""

    def __init__(self, pause: Callable[[], None] = lambda: None) -> None:
        self._pause = pause
        self._members: defaultdict[StackKind, list[_Member]] = defaultdict(list)

    def add(self, expert: int, parts: Sequence[LinearWeight], first_column: int = 0) -> StackKind:
        """The parts `can_stack`."""
        kind = StackKind(None, parts[0].in_features, sum(part.out_features for part in parts), first_column)
        if parts[0].format is WeightFormat.DENSE:
            self._members[kind].append(_Member(expert, [(part.data, None, None, None, part.bias) for part in parts]))
            return kind
        tiles = cut_into_tiles(LinearWeight.stack(parts), self._pause)
        kind = kind._replace(layout=tiles.layout, num_tiles=len(tiles.codes), has_order=tiles.input_order is not None)
        self._members[kind].append(_Member(expert, [(*tiles[1:], _join([part.bias for part in parts]))]))
        return kind

    def place(self, packer: TorchPacker) -> list[ExpertStack]:
        stacks = []
        for kind, members in self._members.items():
            *weights, bias = map(_join, zip(*(piece for member in members for piece in member.pieces), strict=True))
            matrices, *others = (
                None if each is None else packer.place(each, each.dtype if kind.layout else None) for each in weights
            )
            assert matrices is not None
            numbers = packer.place(torch.tensor([member.expert for member in members]), torch.int32)
            high_bits, headers, order = others
            bias = None if bias is None else packer.place(bias)
            stacks.append(ExpertStack(kind, numbers, matrices, high_bits, headers, order, bias))
        return stacks


def _join(tensors: Sequence[Tensor | None]) -> Tensor | None:
    present = [each for each in tensors if each is not None]
    return torch.cat(present) if present else None
