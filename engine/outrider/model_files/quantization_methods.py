"""Reads each method's settings into rules, and refuses the variants that no reader has."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from outrider.model_files.quantization_scheme import (
    EVERY_MODULE,
    Method,
    Rule,
    Scheme,
    UnsupportedSettingError,
    compile_pattern,
    get_group_size,
    get_setting,
    to_block,
)

Settings = Mapping[str, Any]
BITS_NAMES = ("bits", "w_bit", "wbits")
_LAYOUT_NAMES = ("checkpoint_format", "format")
_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp8", "mxfp4-pack", "nvfp4-pack")),
    "mixed-precision",
)
# compressed-tensors also names modules by their class.
_EMBEDDING = r".*embed_tokens(_per_layer)?$"
_CLASS_PATTERNS = {"Linear": re.compile(f"(?!{_EMBEDDING})"), "Embedding": re.compile(_EMBEDDING)}


def _read_awq(settings: Settings) -> list[Rule]:
    if (version := get_setting(settings, ("version", *_LAYOUT_NAMES), str, "gemm").lower()) != "gemm":
        raise UnsupportedSettingError(f"AWQ weights in the {version} layout")
    if get_setting(settings, "backend", str, "").lower() == "llm-awq":
        raise UnsupportedSettingError("AWQ weights in the llm-awq layout")
    if (bits := get_setting(settings, BITS_NAMES, int, 4)) != 4:
        raise UnsupportedSettingError(f"AWQ weights of {bits} bits")
    return _apply_dynamic(settings, lambda own: Scheme(bits, get_group_size(own, 128), is_symmetric=False))


def _read_gptq(settings: Settings) -> list[Rule]:
    return _apply_dynamic(settings, _read_gptq_scheme)


def _read_gptq_scheme(settings: Settings) -> Scheme:
    default = "marlin" if settings.get("is_marlin_format") else "gptq"
    if (layout := get_setting(settings, _LAYOUT_NAMES, str, default).lower()) not in ("gptq", "gptq_v2"):
        raise UnsupportedSettingError(f"GPTQ weights in the {layout} layout")
    if (bits := get_setting(settings, BITS_NAMES, int)) not in (2, 3, 4, 8):
        raise UnsupportedSettingError(f"GPTQ weights of {bits} bits")
    if (word := get_setting(settings, "pack_dtype", str, "int32")) != "int32":
        raise UnsupportedSettingError(f"GPTQ weights packed into {word}")
    group_size = get_group_size(settings, 128)
    is_reordered = get_setting(settings, "desc_act", bool, False) and not settings.get("static_groups")
    return Scheme(
        bits,
        group_size,
        is_symmetric=get_setting(settings, "sym", bool, True),
        stores_zero_minus_one=layout == "gptq",
        needs_group_index=is_reordered and group_size is not None,
    )


def _apply_dynamic(settings: Settings, read_scheme: Callable[[Settings], Scheme]) -> list[Rule]:
    """GPTQModel's `dynamic` overrides settings for the modules that match. After `-:`, they are not quantized."""
    if extra := next((name for name in ("rotation", "adapter") if settings.get(name)), None):
        raise UnsupportedSettingError(f"quantized weights with GPTQModel's {extra}")
    rules: list[Rule] = []
    for pattern in (dynamic := get_setting(settings, "dynamic", dict, {})):
        is_excluded = pattern.startswith("-:")
        scheme = None if is_excluded else read_scheme({**settings, **get_setting(dynamic, pattern, dict, {})})
        rules.append((compile_pattern(re.sub(r"^[-+]:", "", pattern)), scheme))
    return [*rules, (EVERY_MODULE, read_scheme(settings))]


def _read_fp8(settings: Settings) -> list[Rule]:
    if (kind := get_setting(settings, "fmt", str, "e4m3")) != "e4m3":
        raise UnsupportedSettingError(f"FP8 weights of type {kind}")
    block = settings.get("weight_block_size", [128, 128])
    rows, columns = (1, None) if block is None else to_block("weight_block_size", block)
    return [(EVERY_MODULE, Scheme(8, columns, rows, is_float=True))]


def _read_mxfp4(settings: Settings) -> list[Rule]:
    return [(EVERY_MODULE, Scheme(4, 32, is_float=True))]


def _read_compressed_tensors(settings: Settings) -> list[Rule]:
    # The format `dense` stores the zeros of a sparse matrix like any other weight.
    if (sparsity := get_setting(get_setting(settings, "sparsity_config", dict, {}), "format", str, "dense")) != "dense":
        raise UnsupportedSettingError(f"compressed-tensors' sparsity in the format {sparsity}")
    if settings.get("transform_config"):
        raise UnsupportedSettingError("compressed-tensors' transforms (transform_config)")
    schemes: dict[str, Scheme | None] = {}
    for name in (groups := get_setting(settings, "config_groups", dict, {})):
        group, scheme = get_setting(groups, name, dict), None
        if weights := get_setting(group, "weights", dict, {}):
            layout = get_setting(group, "format", str, get_setting(settings, "format", str, "dense"))
            if layout not in _COMPRESSED_FORMATS:
                raise UnsupportedSettingError(f"compressed-tensors weights in the format {layout}")
            scheme = _read_compressed_scheme(weights)
        schemes |= dict.fromkeys(map(str, get_setting(group, "targets", list)), scheme)
    # The library prefers a name to a pattern, and a pattern to a class.
    targets = sorted(schemes, key=lambda target: (target in _CLASS_PATTERNS, target.startswith("re:"), target))
    ignored: list[Rule] = [(_match_target(str(each)), None) for each in get_setting(settings, "ignore", list, [])]
    return ignored + [(_match_target(target), schemes[target]) for target in targets]


def _read_compressed_scheme(weights: Settings) -> Scheme:
    kind, bits = get_setting(weights, "type", str, "int").lower(), get_setting(weights, "num_bits", int, 8)
    is_symmetric = get_setting(weights, "symmetric", bool, True)
    if bits not in {"int": range(2, 9), "float": (4, 8)}.get(kind, ()):
        raise UnsupportedSettingError(f"compressed-tensors weights of type {kind} with {bits} bits")
    if kind == "float" and not is_symmetric:
        raise UnsupportedSettingError("compressed-tensors weights of type float with zero points")
    implied = "tensor" if weights.get("group_size") is None else "group"
    block: tuple[int | None, int | None]
    match strategy := get_setting(weights, "strategy", str, implied).lower():
        case "tensor":
            block = None, None
        case "channel":
            block = 1, None
        case "group" | "tensor_group":
            block = 1, get_group_size(weights)
        case "block":
            block = to_block("block_structure", weights.get("block_structure"))
        case _:
            raise UnsupportedSettingError(f"compressed-tensors weights with the strategy {strategy}")
    if (kind, bits) == ("float", 4) and block not in ((1, 16), (1, 32)):
        raise UnsupportedSettingError("4-bit floats in groups of neither 16 nor 32")
    is_reordered = weights.get("actorder") in (True, "group", "dynamic") and strategy == "group"
    return Scheme(bits, block[1], block[0], kind == "float", is_symmetric, needs_group_index=is_reordered)


def _match_target(target: str) -> re.Pattern[str]:
    pattern = target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"
    return _CLASS_PATTERNS.get(target) or compile_pattern(pattern)


RULE_READERS: Mapping[Method, Callable[[Settings], list[Rule]]] = {
    Method.AWQ: _read_awq,
    Method.GPTQ: _read_gptq,
    Method.COMPRESSED_TENSORS: _read_compressed_tensors,
    Method.FP8: _read_fp8,
    Method.MXFP4: _read_mxfp4,
}
