"""Reads a GGUF model's tensors in pieces. The file is never mapped, so its pages do not count as resident."""

import os
from collections.abc import Iterator
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray

from outrider.errors import StartupError
from outrider.model_files.gguf.model import DENSE_TYPES, GgufModel, stamp_file
from outrider.model_files.gguf.tensors import Reordering
from outrider.model_files.gguf.views import TensorView
from outrider.models.gguf.blocks import UNPACKERS, Bytes
from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import CODES, MatrixHeader, WeightFormat

_WEIGHTS_AT_ONCE = 1 << 19  # so that the temporaries stay in the CPU's cache


class GgufTensor:
    """One tensor, with transformers' order and values. A quantized matrix is also a `QuantizedMatrix`."""

    def __init__(self, model: GgufModel, stored: TensorView) -> None:
        self.tensor_names = (stored.name,)
        self.is_quantized_matrix = stored.dtype not in DENSE_TYPES and len(stored.shape) == 2
        self._stored = stored
        self._stamp = model.stamps[stored.path]

    @property
    def header(self) -> MatrixHeader:
        (out_features, in_features), kind = self._stored.shape, self._stored.dtype
        if kind not in UNPACKERS:
            return MatrixHeader(out_features, in_features, WeightFormat.DENSE, 0, kind)
        weight_format = UNPACKERS[kind][0]
        return MatrixHeader(out_features, in_features, weight_format, CODES[weight_format].group_size or 0, kind)

    def read(self) -> LinearWeight:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        if (header := self.header).format is WeightFormat.DENSE:
            return LinearWeight.dense(self.read_floats())
        unpack, (_, block_bytes) = (
            UNPACKERS[self._stored.dtype][1],
            GGML_QUANT_SIZES[GGMLQuantizationType[self._stored.dtype]],
        )
        fields: dict[str, np.ndarray] = {}
        for rows, piece in self._read_pieces():
            for name, values in unpack(piece.reshape(-1, block_bytes)).items():
                if name not in fields:
                    fields[name] = np.empty((header.out_features, values.size // len(piece)), values.dtype)
                fields[name][rows] = values.reshape(len(piece), -1)
        tensors = {name: torch.from_numpy(values) for name, values in fields.items()}
        for tensor in filter(torch.is_floating_point, tensors.values()):
            self._require_finite(tensor)
        tensors["data"] = tensors["data"].view(header.out_features, -1, header.group_size)
        if (order := self._order_inputs()) is not None:
            tensors["input_order"] = order
        return LinearWeight(header.format, header.in_features, **tensors)

    def read_floats(self) -> torch.Tensor:
        """A quantized tensor comes in float32, and any other in the type that it is stored in."""
        tensor, expected = self._read_values(), self._stored.expected
        if (order := self._order_inputs()) is not None:
            tensor = tensor[..., order.argsort()]
        if expected.is_negative_exp:
            if not (tensor < 0).all():
                raise self._damaged("holds a value that is not negative")
            return tensor.float().neg().log()
        return tensor.float() - expected.offset if expected.offset else tensor

    def check_written(self) -> None:
        """A downloader may give a file its full size first. Every layer has norms, and no norm is all zeros."""
        if self._stored.name.endswith("_norm.weight") and not self._read_values().any():
            raise self._damaged("holds only zeros, as after an unfinished download")

    def _read_values(self) -> torch.Tensor:
        """Only the rows are put in order."""
        from gguf import GGMLQuantizationType, dequantize

        kind, shape = self._stored.dtype, self._stored.shape
        tensor = torch.empty(shape, dtype=getattr(torch, DENSE_TYPES.get(kind, "float32")))
        as_bytes = tensor.view(-1, shape[-1]).view(torch.uint8).numpy()
        for rows, piece in self._read_pieces():
            with np.errstate(all="ignore"):  # a damaged scale is named below
                values = piece if kind in DENSE_TYPES else dequantize(piece, GGMLQuantizationType[kind])
            as_bytes[rows] = values.view("B")
            self._require_finite(tensor.view(-1, shape[-1])[rows])
        return tensor

    def _order_inputs(self) -> torch.Tensor | None:
        """Where each value of a stored row belongs, if the converter moved them. A vector is one row."""
        reordering, shape = self._stored.expected.reordering, self._stored.shape
        if reordering and (reordering.is_of_inputs or len(shape) == 1):
            return torch.from_numpy(_find_places(reordering, shape[-1]))
        return None

    def _require_finite(self, values: torch.Tensor) -> None:
        if not all(map(torch.isfinite, values.aminmax())):
            raise self._damaged("holds NaN or infinity")

    def _damaged(self, cause: str) -> StartupError:
        return StartupError(f"{self._stored.path} is damaged: {self._stored.name} {cause}; download or copy it again")

    def _read_pieces(self) -> Iterator[tuple[slice | NDArray[np.int64], Bytes]]:
        """Yields whole rows, as [rows, bytes of a row], after the rows that they are in transformers."""
        stored, num_rows, reordering = self._stored, prod(self._stored.shape[:-1]), self._stored.expected.reordering
        row_bytes, step = (stored.end - stored.start) // num_rows, max(1, _WEIGHTS_AT_ONCE // stored.shape[-1])
        places = None
        if reordering and not reordering.is_of_inputs and len(stored.shape) > 1:
            places = _find_places(reordering, num_rows)
        try:
            with stored.path.open("rb") as file:
                file.seek(stored.start)
                for start in range(0, num_rows, step):
                    piece = np.empty((min(step, num_rows - start), row_bytes), np.uint8)
                    if file.readinto(piece.data) < piece.size or stamp_file(os.fstat(file.fileno())) != self._stamp:
                        raise StartupError(f"{stored.path} changed while it was being read; start again")
                    rows = slice(start, start + len(piece))
                    yield rows if places is None else places[rows], piece
        except OSError as error:
            raise StartupError(f"cannot read {stored.path}: {error.strerror}") from error


def _find_places(reordering: Reordering, count: int) -> NDArray[np.int64]:
    """Returns transformers' index of each stored feature."""
    outer, inner, run, start, _ = reordering
    moved = np.arange(start, count, dtype=np.int64).reshape(-1, outer, inner, run).swapaxes(1, 2)
    return np.concatenate([np.arange(start, dtype=np.int64), moved.ravel()])
