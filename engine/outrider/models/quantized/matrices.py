"""Finds the quantized matrices among a checkpoint's tensors.

The tensors say which modules are quantized, and the settings say how. So any module may be left in floats.
"""

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from outrider.errors import StartupError
from outrider.model_files.layout import read_stated_config
from outrider.model_files.quantization import read_quantization
from outrider.model_files.quantization_scheme import Method, Scheme
from outrider.models.experts import is_stack
from outrider.models.families.base import Family
from outrider.models.quantized.awq import AWQMatrix
from outrider.models.quantized.compressed_integers import CompressedIntegerMatrix
from outrider.models.quantized.fp4 import MXFP4Matrix, NVFP4Matrix
from outrider.models.quantized.fp8 import FP8Matrix
from outrider.models.quantized.gptq import GPTQMatrix
from outrider.models.quantized.stacks import StoredStack
from outrider.models.quantized.stored_matrix import StoredMatrix
from outrider.models.tensor_files import READABLE_TYPES, TensorFiles

# Other servers quantize activations and the KV cache with these. Here neither is quantized their way.
_ACTIVATION_SCALES = re.compile(r"(\.(input|input_global|output|q|k|v|kv|prob)|[._]activation)_(scale|zero_point)$")
_CODES_SUFFIXES = {
    Method.AWQ: (".qweight",),
    Method.GPTQ: (".qweight",),
    Method.COMPRESSED_TENSORS: (".weight_packed", ".weight"),
    Method.FP8: (".weight",),
    Method.MXFP4: ("_blocks",),
}


def find_quantized_matrices(config: Mapping[str, Any], files: TensorFiles) -> dict[str, StoredMatrix | StoredStack]:
    """By module. `config` is the content of config.json. A vision tower is never read, so it may be in any format."""
    keys = filter(Family().rename_tensor, files)
    if (quantization := read_quantization(files.folder, config)) is None:
        if packed := next((key for key in keys if key.endswith((".qweight", ".weight_packed", "_proj_blocks"))), None):
            raise StartupError(f"{files.name} has the quantized tensor {packed:.200}, but no quantization_config")
        return {}
    matrices: dict[str, StoredMatrix | StoredStack] = {}
    for key in keys:
        dtype, shape = files.describe(key)
        suffix = next(filter(key.endswith, _CODES_SUFFIXES[quantization.method]), None)
        is_stacked = is_stack(key.removesuffix("_blocks")) and len(shape) == {"F8_E4M3": 3, "U8": 4}.get(dtype)
        if is_stacked and is_stack(key):
            suffix = ""
        if suffix is None or (suffix == ".weight" and dtype in READABLE_TYPES):
            continue
        module = key.removesuffix(suffix)
        if floats := next((name for name in (f"{module}.weight", module) if name != key and name in files), None):
            raise StartupError(f"{files.name} has both {key:.200} and {floats:.200}")
        if (scheme := quantization.find_scheme(module)) is None:
            raise StartupError(f"{files.name}: {key:.200} is quantized, but the quantization settings leave it out")
        open_matrix = partial(_choose_reader(quantization.method, scheme), module=module, scheme=scheme)
        matrices[module] = StoredStack(files, key, open_matrix) if is_stacked else open_matrix(files)
    return matrices


def find_needless_tensors(unread: Collection[str], files: TensorFiles, modules: Collection[str]) -> set[str]:
    """Of the tensors that the decoder does not read, those that may be left out. `modules` are the quantized ones."""

    def is_zero_bias(key: str) -> bool:  # AutoGPTQ gives one to every layer that has none
        module, _, kind = key.rpartition(".")
        is_bias = kind == "bias" and module in modules and files.describe(key)[0] in READABLE_TYPES
        return is_bias and not files.read_stored(key).any()

    if not (unread and read_quantization(files.folder, read_stated_config(files.folder))):
        return set()
    return {key for key in unread if _ACTIVATION_SCALES.search(key) or is_zero_bias(key)}


def _choose_reader(method: Method, scheme: Scheme) -> type[StoredMatrix]:
    if not scheme.is_float:
        return {Method.AWQ: AWQMatrix, Method.GPTQ: GPTQMatrix}.get(method, CompressedIntegerMatrix)
    if scheme.bits == 8:
        return FP8Matrix
    return MXFP4Matrix if scheme.group_size == 32 else NVFP4Matrix
