"""The base class of the readers: it finds a module's tensors, checks them, and reads its scales."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Protocol

import torch
from torch import Tensor

from outrider.errors import StartupError
from outrider.model_files.quantization_scheme import Scheme
from outrider.models.linear_weight import LinearWeight
from outrider.models.quantized.packing import group_codes, order_by_group
from outrider.models.tensor_files import FLOAT_TYPES
from outrider.models.weight_format import MatrixHeader, WeightFormat

EXPONENT_TYPES = ("F8_E8M0", "U8")  # either holds e, for a scale of 2 ** (e - 127)
SCALE_TYPES = tuple(FLOAT_TYPES)


class Tensors(Protocol):
    """What a reader needs of a TensorFiles."""

    name: str

    def __contains__(self, key: object) -> bool: ...

    def describe(self, key: str) -> tuple[str, tuple[int, ...]]: ...

    def read_stored(self, key: str) -> Tensor: ...


class StoredMatrix(ABC):
    """Creating one checks its tensors' headers and its group index. Only `read` touches the codes and the scales.

    A tensor's suffix is what follows the module's name.
    """

    header: MatrixHeader

    def __init__(self, files: Tensors, module: str, scheme: Scheme) -> None:
        self.tensor_names: list[str] = []  # that of the codes comes first
        self._files = files
        self._module = module
        self._scheme = scheme
        self._input_order: Tensor | None = None
        self._inspect()

    @abstractmethod
    def _inspect(self) -> None:
        """Calls `_describe`, and checks every tensor."""

    @abstractmethod
    def read(self) -> LinearWeight:
        """The whole matrix, without its bias."""

    def _describe(self, out_features: int, in_features: int, weight_format: WeightFormat, name: str) -> None:
        group_size = min(self._scheme.group_size or in_features, in_features)
        self.header = MatrixHeader(out_features, in_features, weight_format, group_size, name)
        self._num_groups = -(-in_features // group_size)

    def _has(self, suffix: str) -> bool:
        return self._module + suffix in self._files

    def _find(self, suffix: str, dtypes: Collection[str], ndim: int | None = None) -> tuple[int, ...]:
        """Returns the tensor's shape, and counts it as one of this matrix's."""
        dtype, shape = self._files.describe(self._module + suffix)
        if dtype not in dtypes:
            raise self._error(suffix, f"is stored as {dtype}, but must be {' or '.join(dtypes)}")
        if 0 in shape or ndim not in (None, len(shape)):
            raise self._error(suffix, f"has shape {shape}, which does not fit a quantized matrix")
        self._claim(suffix)
        return shape

    def _claim(self, suffix: str) -> None:
        if self._has(suffix) and self._module + suffix not in self.tensor_names:
            self.tensor_names.append(self._module + suffix)

    def _check(self, suffix: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> None:
        """The tensor must have one of these shapes."""
        if (found := self._find(suffix, dtypes)) not in shapes:
            reason = f"the module's other tensors and the quantization settings imply {shapes[0]}"
            raise self._error(suffix, f"has shape {found}, but {reason}")

    def _check_block_shape(self, suffix: str, dtypes: Collection[str]) -> None:
        """For a tensor with a value for each block. One value alone may have no axes, and a column just one."""
        rows = -(-self.header.out_features // (self._scheme.block_rows or self.header.out_features))
        shapes = [(rows, self._num_groups), *[(rows,)] * (self._num_groups == 1)]
        self._check(suffix, dtypes, *shapes, *[()] * (rows == self._num_groups == 1))

    def _inspect_group_index(self, suffix: str) -> None:
        if not (self._has(suffix) or self._scheme.needs_group_index):
            return
        self._check(suffix, ("I32", "I64"), (self.header.in_features,))
        index, size = self._read(suffix).long(), self.header.group_size
        if not self._scheme.needs_group_index and (index == -1).all():  # compressed-tensors' value for no order
            return
        if index.min() < 0 or index.max() >= self._num_groups:
            raise self._error(suffix, f"names a group that is not from 0 to {self._num_groups - 1}")
        if index.bincount().max() > size:
            raise self._error(suffix, f"puts more than {size} input features in one group")
        self._input_order = order_by_group(index, self._num_groups, size)

    def _read(self, suffix: str) -> Tensor:
        return self._files.read_stored(self._module + suffix)

    def _read_scales(self, suffix: str) -> Tensor:
        """Scales of one byte are widened to bfloat16, which holds them all exactly."""
        scales = self._read(suffix)
        if scales.element_size() == 1:
            scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).bfloat16()
        if not all(bound.isfinite() for bound in scales.aminmax()):
            raise self._error(suffix, "holds NaN or infinity")
        return scales

    def _repeat_blocks(self, by_block: Tensor) -> Tensor:
        """Returns [out_features, groups]."""
        out_features = self.header.out_features
        block_rows = min(self._scheme.block_rows or out_features, out_features)
        return by_block.reshape(-1, self._num_groups)[torch.arange(out_features) // block_rows]

    def _build(self, read_rows: Callable[[slice], Tensor], scales: Tensor, zeros: Tensor | None = None) -> LinearWeight:
        """`read_rows` returns the codes of some output features, in the order of the input features."""
        header = self.header
        codes = group_codes(read_rows, (header.out_features, scales.shape[1], header.group_size), self._input_order)
        zeros = None if zeros is None else zeros.contiguous()
        return LinearWeight(
            header.format, header.in_features, codes, scales.contiguous(), zeros, input_order=self._input_order
        )

    def _error(self, suffix: str, problem: str) -> StartupError:
        return StartupError(f"{self._files.name}: {self._module:.200}{suffix} {problem}")
