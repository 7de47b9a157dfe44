"""Reads the values of options as vLLM spells them. Each reader raises ValueError with the rest of a sentence."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from outrider.errors import shorten

# By vLLM's name for a parser: the format that it reads.
TOOL_FORMATS = {
    **dict.fromkeys(("hermes", "qwen3_json", "granite4"), "Hermes"),
    **dict.fromkeys(("llama3_json", "llama4_json"), "Llama"),
    "mistral": "Mistral",
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), "XML"),
    "openai": "Harmony",
    "gemma4": "Gemma",
    "granite": "Granite",
    "phi4_mini_json": "Phi",
}
REASONING_FORMATS = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "nemotron_v3", "granite_thinking_parser"), "<think>"),
    "mistral": "[THINK]",
    "gemma4": "<|channel>thought",
    "openai_gptoss": "<|channel|>analysis<|message|>",
}
# By vLLM's name for a method or for its kernels: the checkpoint's `quant_method`.
QUANTIZATIONS = {
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), "gptq"),
    **{name: name for name in ("compressed-tensors", "fp8", "mxfp4", "gguf")},
}
_MAX_JSON = 1 << 16
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?)([kmgtKMGT])")


def read_size(value: Any) -> Any:
    """32k is 32,000 and 32K is 32,768. Any other value is left for its option to check."""
    if not (isinstance(value, str) and (match := _SIZE.fullmatch(value.strip()))):
        return value
    number, unit = match.groups()
    return round(float(number) * (1000 if unit.islower() else 1024) ** (1 + "kmgt".index(unit.lower())))


def read_json(value: Any) -> Any:
    """A file gives the value itself, and a flag its JSON."""
    if not isinstance(value, str):
        return value
    if len(value) > _MAX_JSON:
        raise ValueError(f"is longer than the limit of {_MAX_JSON:,} characters")
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError("must be JSON; in a shell, put it in single quotes") from None


def read_object(value: Any) -> dict[str, Any]:
    if not isinstance(content := read_json(value), dict):
        raise ValueError("must be a JSON object")
    return {str(key): inner for key, inner in content.items()}


def _read_length(value: Any) -> Any:
    return None if str(value).strip().lower() in ("auto", "-1") else read_size(value)


def _read_sampling(value: Any) -> dict[str, Any]:
    from outrider.model_files.generation_config import SAMPLING_FIELDS, to_sampling_defaults  # it imports NumPy

    content = read_object(value)
    if unknown := sorted(content.keys() - SAMPLING_FIELDS):
        raise ValueError(f"cannot set {shorten(unknown[0])!r}; it takes {', '.join(SAMPLING_FIELDS)}")
    try:
        to_sampling_defaults(content)
    except ValueError as error:
        raise ValueError(f"has a bad value: {error}") from None
    return content


def _rename(names: Mapping[str, str], value: Any) -> Any:
    return names.get(value.strip(), value) if isinstance(value, str) else value


def _require_one_of(names: Mapping[str, str], advice: str, value: Any) -> str | None:
    if (name := str(value).strip()) in ("None", "none"):
        return None
    if name not in names:
        raise ValueError(f"{shorten(name)!r} is not supported, only {', '.join(names)}; {advice}")
    return name


VALUE_READERS: dict[str, Callable[[Any], Any]] = {
    "dtype": partial(_rename, {"half": "float16", "float": "float32"}),
    "generation_config": partial(_rename, {"vllm": "none"}),
    "override_generation_config": _read_sampling,
    "max_model_len": _read_length,
    "max_num_batched_tokens": read_size,
    "quantization": partial(_require_one_of, QUANTIZATIONS, "to round weights as they load, use --quantize"),
    "tool_call_parser": partial(
        _require_one_of, TOOL_FORMATS, "leave it out to serve without tools, or give a --chat-template in such a format"
    ),
    "reasoning_parser": partial(_require_one_of, REASONING_FORMATS, "leave it out, and reasoning stays in the content"),
}
