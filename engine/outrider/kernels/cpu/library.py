"""Loads a build of the C kernels, and declares the records of csrc/kernels.h for ctypes."""

import ctypes
import importlib.util
from ctypes import c_float, c_int, c_int64, c_void_p
from functools import cache

MAX_HEAD_DIM = 512


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class CBatch(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "num_rows num_logit_rows num_sequences"),
        *_fields(c_void_p, "tokens positions slot_mapping logit_rows blocks parents sequences scores"),
        ("score_stride", c_int64),
        ("adapters", c_void_p),
    )


class CCall(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "kernel input other output weights bias staging layout input_order keys values details"),
        *_fields(c_void_p, "window_pages state_pages"),
        *_fields(c_int64, "input_width other_width output_width first_column depth logit_rows_only"),
        *_fields(c_int64, "num_heads num_kv_heads head_dim rotated_dim window extent_size"),
        *_fields(c_float, "epsilon scale cap slope cubic limit offset"),
    )


class Library:
    def __init__(self, name: str, path: str) -> None:
        self.name = name
        self._code = ctypes.CDLL(path)
        self._code.is_supported.restype = ctypes.c_bool
        self._code.replay.argtypes = (c_void_p, c_int64, c_void_p)
        self.is_supported: bool = self._code.is_supported()
        self.panel_width = c_int.in_dll(self._code, "panel_width").value
        self.tile_rows = c_int.in_dll(self._code, "tile_rows").value

    def start_threads(self, wanted: int) -> int:
        return int(self._code.start_threads(wanted))

    def address(self, name: str) -> int | None:
        return ctypes.cast(self._code[name], c_void_p).value

    def replay(self, calls: ctypes.Array[CCall], batch: CBatch) -> None:
        self._code.replay(calls, len(calls), ctypes.byref(batch))


@cache
def load_library(name: str) -> Library | None:
    """Returns None where this instruction set was not built, or was built for another system."""
    spec = importlib.util.find_spec(f"outrider.kernels.cpu._{name}")
    try:
        return Library(name, spec.origin) if spec and spec.origin else None
    except OSError:
        return None
