"""A quantized stack of experts: each of its tensors has the experts as a first axis, as in gpt-oss's MXFP4 files."""

from collections.abc import Callable, Iterator

from torch import Tensor

from outrider.errors import StartupError
from outrider.models.linear_weight import LinearWeight
from outrider.models.quantized.stored_matrix import StoredMatrix, Tensors
from outrider.models.tensor_files import TensorFiles


class _OneExpert:
    """Shows a reader one expert's part of every tensor."""

    def __init__(self, files: TensorFiles, num_experts: int, index: int) -> None:
        self.name = f"{files.name}, in each expert"
        self._files = files
        self._num_experts = num_experts
        self._index = index

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def describe(self, key: str) -> tuple[str, tuple[int, ...]]:
        dtype, shape = self._files.describe(key)
        if shape[:1] != (self._num_experts,):
            reason = f"the module's other tensors have {self._num_experts} experts"
            raise StartupError(f"{self._files.name}: {key:.200} has shape {shape}, but {reason}")
        return dtype, shape[1:]

    def read_stored(self, key: str) -> Tensor:
        return self._files.read_stored(key)[self._index]


class StoredStack:
    def __init__(self, files: TensorFiles, codes: str, open_matrix: Callable[[Tensors], StoredMatrix]) -> None:
        """`codes` names the tensor of the weights themselves."""
        self.key = codes.removesuffix("_blocks")  # the name of the stack in floats
        self.num_experts = files.describe(codes)[1][0]
        self._files = files
        self._open_matrix = open_matrix
        first = self._open(0)
        self.header, self.tensor_names = first.header, first.tensor_names  # the header is one expert's

    def read(self) -> Iterator[LinearWeight]:
        """One expert at a time, so that the unpacked codes stay small."""
        return (self._open(index).read() for index in range(self.num_experts))

    def _open(self, index: int) -> StoredMatrix:
        return self._open_matrix(_OneExpert(self._files, self.num_experts, index))
