"""Reads a GGUF model's tensors in pieces. The file is never mapped, so its pages do not count as resident."""

import os
from collections.abc import Iterator
from math import prod

import numpy as np
import torch

from outrider.errors import StartupError
from outrider.model_files.gguf.model import DENSE_TYPES, GgufModel, stamp_file
from outrider.model_files.json_files import StoredTensor
from outrider.models.gguf.blocks import UNPACKERS, Bytes
from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import CODES, MatrixHeader, WeightFormat

_WEIGHTS_AT_ONCE = 1 << 19  # so that the temporaries stay in the CPU's cache


class GgufTensor:
    """One tensor, with its rows in transformers' order. A quantized matrix is also a `QuantizedMatrix`."""

    def __init__(self, model: GgufModel, stored: StoredTensor) -> None:
        self.tensor_names = (stored.name,)
        self.is_quantized_matrix = stored.dtype not in DENSE_TYPES and len(stored.shape) == 2
        self._stored = stored
        self._stamp = model.stamps[stored.path]
        is_rotated = model.interleaves_rope and stored.name.split(".")[-2] in ("attn_q", "attn_k")
        self._head_dim: int | None = model.config["head_dim"] if is_rotated else None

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
                fields[name][rows].reshape(values.shape)[:] = values
        tensors = {name: torch.from_numpy(values) for name, values in fields.items()}
        for tensor in filter(torch.is_floating_point, tensors.values()):
            self._require_finite(tensor)
        tensors["data"] = tensors["data"].view(header.out_features, -1, header.group_size)
        return LinearWeight(header.format, header.in_features, **tensors)

    def read_floats(self) -> torch.Tensor:
        """A quantized tensor comes in float32, and any other in the type that it is stored in."""
        from gguf import GGMLQuantizationType, dequantize

        kind, shape = self._stored.dtype, self._stored.shape
        tensor = torch.empty(shape, dtype=getattr(torch, DENSE_TYPES.get(kind, "float32")))
        as_bytes = tensor.view(-1, shape[-1]).view(torch.uint8).numpy()
        for rows, piece in self._read_pieces():
            with np.errstate(all="ignore"):  # a damaged scale is named below
                values = piece if kind in DENSE_TYPES else dequantize(piece, GGMLQuantizationType[kind])
            as_bytes[rows] = values.view("B")
            self._require_finite(tensor.view(-1, shape[-1])[rows])
        if self._head_dim and len(shape) == 1:
            return tensor.view(-1, self._head_dim // 2, 2).transpose(1, 2).flatten()
        return tensor

    def check_written(self) -> None:
        """A downloader may give a file its full size first. Every layer has norms, and no norm is all zeros."""
        if self._stored.name.endswith("_norm.weight") and not self.read_floats().any():
            raise self._damaged("holds only zeros, as after an unfinished download")

    def _require_finite(self, values: torch.Tensor) -> None:
        if not all(map(torch.isfinite, values.aminmax())):
            raise self._damaged("holds NaN or infinity")

    def _damaged(self, cause: str) -> StartupError:
        return StartupError(f"{self._stored.path} is damaged: {self._stored.name} {cause}; download or copy it again")

    def _read_pieces(self) -> Iterator[tuple[slice, Bytes]]:
        """Yields whole rows, as [rows, bytes of a row]. A vector is one row."""
        stored, num_rows = self._stored, prod(self._stored.shape[:-1])
        head_dim, row_bytes = (
            self._head_dim if len(stored.shape) == 2 else None,
            (stored.end - stored.start) // num_rows,
        )
        step = (head_dim or 1) * max(1, _WEIGHTS_AT_ONCE // (stored.shape[-1] * (head_dim or 1)))
        try:
            with stored.path.open("rb") as file:
                file.seek(stored.start)
                for start in range(0, num_rows, step):
                    piece = np.empty((min(step, num_rows - start), row_bytes), np.uint8)
                    if file.readinto(piece.data) < piece.size or stamp_file(os.fstat(file.fileno())) != self._stamp:
                        raise StartupError(f"{stored.path} changed while it was being read; start again")
                    if head_dim:  # transformers has the first of every pair in a head, then the second of every pair
                        piece = piece.reshape(-1, head_dim // 2, 2, row_bytes).swapaxes(1, 2).reshape(piece.shape)
                    yield slice(start, start + len(piece)), piece
        except OSError as error:
            raise StartupError(f"cannot read {stored.path}: {error.strerror}") from error
