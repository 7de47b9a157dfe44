"""Compares what the options expect with what the model and the device turn out to be."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.model_files.quantization import name_quantization
from outrider.runner.batch_limits import choose_batch_limits
from outrider_cluster.config.settings import Settings, flag_name
from outrider_cluster.config.vllm.values import QUANTIZATIONS, REASONING_FORMATS, TOOL_FORMATS

if TYPE_CHECKING:
    from outrider.text.tokenizer import Tokenizer


def check_quantization(expected: str | None, model: Path) -> None:
    if expected is None or (found := name_quantization(model)) == QUANTIZATIONS[expected]:
        return
    if found:
        raise StartupError(f"--quantization is {expected}, but the checkpoint is {found}; leave the option out")
    raise StartupError(
        f"--quantization is {expected}, but the checkpoint is not quantized; "
        "name one that is, or round its weights with --quantize int8 or int4"
    )


def suggest_draft(settings: Settings) -> list[str]:
    """Returns a notice if the server may learn, but has no draft model or head to train."""
    if settings.learn and not settings.trains:
        return ["there is no draft model or head to train; --draft eagle grows a head from this server's traffic"]
    return []


def compare_limits(config: EngineConfig, device: str) -> Iterator[str]:
    """Yields a notice for each option that this device does not take as it was given."""
    limits = choose_batch_limits(config, device)
    for option, limit in ("max_num_batched_tokens", limits.tokens), ("max_num_seqs", limits.requests):
        if (getattr(config, option) or 0) > limit:
            yield f"{flag_name(option)} is lowered to {limit}, the most that the {device} kernels take"
    if device == "cpu" and config.gpu_memory_utilization:
        yield "--gpu-memory-utilization changes nothing here: the target runs on a CPU, where --kv-cache-gb applies"
    if device == "cpu" and config.enforce_eager:
        yield "--enforce-eager changes nothing here: the target runs on a CPU, which has no CUDA graphs"


def compare_parsers(settings: Settings, tokenizer: "Tokenizer") -> Iterator[str]:
    """Yields a notice for each parser that is named, with the format that is used."""
    if name := settings.tool_call_parser:
        if (found := _name_tool_format(tokenizer)) == TOOL_FORMATS[name]:
            yield f"--tool-call-parser changes nothing here: the chat template already selects the {found} format"
        elif found:
            yield f"--tool-call-parser is {name}, but the chat template selects the {found} format, which is used"
        else:
            yield f"--tool-call-parser is {name}, but the chat template's format is unknown, so tools get a 400"
    if name := settings.reasoning_parser:
        if (found := _name_reasoning_format(tokenizer)) == REASONING_FORMATS[name]:
            yield f"--reasoning-parser changes nothing here: the model's {found} blocks are always parsed"
        elif found:
            yield f"--reasoning-parser is {name}, but the model has {found} blocks, and those are parsed"
        else:
            yield f"--reasoning-parser is {name}, but the model has no reasoning markers, so all its text is content"


def _name_tool_format(tokenizer: "Tokenizer") -> str | None:
    # The gateway's modules import transformers, which only a replica can afford.
    from outrider_services.gateway.chat.tool_formats.detection import detect_tool_format

    found = detect_tool_format(tokenizer.chat_template(with_tools=True))
    return found.family if found else None


def _name_reasoning_format(tokenizer: "Tokenizer") -> str | None:
    from outrider_services.gateway.chat.output_format import ReasoningMode
    from outrider_services.gateway.chat.template import TemplateAdapter

    found = TemplateAdapter(tokenizer, with_tools=False).output_format("", frozenset())
    return None if found.reasoning is ReasoningMode.NONE else found.think_markers[0]
