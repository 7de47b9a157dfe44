"""Takes GGUF's blocks apart into a LinearWeight's codes and scales. No value changes.

Each function gets [blocks, bytes of a block], and returns fields whose first axis is the blocks.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from outrider.models.weight_format import WeightFormat

Bytes = NDArray[np.uint8]
Fields = dict[str, NDArray[np.generic]]
_IQ4_CODES = np.add([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], 128).astype(np.uint8)
_POWERS_OF_TWO = np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)  # 255 stands for NaN
_EACH_BYTE = 0x0101010101010101


def _split_bits(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes hold that many values in their lowest bits, then as many in the next bits, and so on."""
    word = np.dtype(f"u{min(run, 8)}")  # NumPy shifts a word as fast as a byte
    words = np.ascontiguousarray(packed).view(word).reshape(-1, run // word.itemsize)
    mask = word.type(_EACH_BYTE * ((1 << bits) - 1) % (1 << 8 * word.itemsize))
    runs = [((words >> word.type(shift)) & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.concatenate(runs, axis=1).view(np.uint8).reshape(len(packed), -1)


def _join_bits(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    return low | (high * np.uint8(1 << low_bits))


def _float16(blocks: Bytes, start: int) -> NDArray[np.float16]:
    return blocks[:, start : start + 2].view(np.float16)


def _q8_0(blocks: Bytes) -> Fields:
    return {"scales": _float16(blocks, 0), "data": blocks[:, 2:] ^ np.uint8(128)}


def _q4_0(blocks: Bytes) -> Fields:
    return {"scales": _float16(blocks, 0), "data": _split_bits(blocks[:, 2:], 4, 16)}


def _q5_0(blocks: Bytes) -> Fields:
    high = np.unpackbits(blocks[:, 2:6].ravel(), bitorder="little").reshape(-1, 32)
    return {"scales": _float16(blocks, 0), "data": _join_bits(_split_bits(blocks[:, 6:], 4, 16), high, 4)}


def _iq4_nl(blocks: Bytes) -> Fields:
    return {"scales": _float16(blocks, 0), "data": _IQ4_CODES.take(_split_bits(blocks[:, 2:], 4, 16))}


def _mxfp4(blocks: Bytes) -> Fields:
    return {"scales": _POWERS_OF_TWO.take(blocks[:, :1]), "data": _split_bits(blocks[:, 1:], 4, 16)}


def _scales_and_mins(blocks: Bytes) -> Fields:
    """Eight scales and eight mins of 6 bits. The last four of each have their top bits above the first four."""
    scales, mins, rest = np.ascontiguousarray(blocks[:, 4:16]).view(np.uint32).T
    fields: Fields = {"block_scales": _float16(blocks, 0), "block_mins": _float16(blocks, 2)}
    for name, first, low in (("scales", scales, rest), ("mins", mins, rest >> 4)):
        last = (low & 0x0F0F0F0F) | ((first >> 2) & 0x30303030)
        fields[name] = np.stack([first & 0x3F3F3F3F, last], axis=1).view(np.uint8)
    return fields


def _q4_k(blocks: Bytes) -> Fields:
    return _scales_and_mins(blocks) | {"data": _split_bits(blocks[:, 16:], 4, 32)}


def _q5_k(blocks: Bytes) -> Fields:
    codes = _join_bits(_split_bits(blocks[:, 48:], 4, 32), _split_bits(blocks[:, 16:48], 1, 32), 4)
    return _scales_and_mins(blocks) | {"data": codes}


def _q6_k(blocks: Bytes) -> Fields:
    codes = _join_bits(_split_bits(blocks[:, :128], 4, 64), _split_bits(blocks[:, 128:192], 2, 32), 4)
    return {"data": codes, "scales": blocks[:, 192:208].view(np.int8), "block_scales": _float16(blocks, 208)}


def _q3_k(blocks: Bytes) -> Fields:
    """Its codes stand for -4 to 3, and its scales for -32 to 31."""
    codes = _join_bits(_split_bits(blocks[:, 32:96], 2, 32), _split_bits(blocks[:, :32], 1, 32), 2)
    scales = _join_bits(_split_bits(blocks[:, 96:104], 4, 8), _split_bits(blocks[:, 104:108], 2, 4), 4)
    return {"data": codes + np.uint8(28), "scales": scales.view(np.int8) - 32, "block_scales": _float16(blocks, 108)}


# By GGUF's name of a type. Any other type is widened.
UNPACKERS: dict[str, tuple[WeightFormat, Callable[[Bytes], Fields]]] = {
    "Q4_0": (WeightFormat.Q4_0, _q4_0),
    "Q5_0": (WeightFormat.Q5_0, _q5_0),
    "Q8_0": (WeightFormat.Q8_0, _q8_0),
    "Q4_K": (WeightFormat.Q4_K, _q4_k),
    "Q5_K": (WeightFormat.Q5_K, _q5_k),
    "Q6_K": (WeightFormat.Q6_K, _q6_k),
    "MXFP4": (WeightFormat.MXFP4, _mxfp4),
    "Q3_K": (WeightFormat.Q6_K, _q3_k),
    "IQ4_NL": (WeightFormat.Q8_0, _iq4_nl),
}
