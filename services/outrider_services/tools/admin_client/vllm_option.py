"""Says how vLLM drafts with an exported folder, or why it cannot. The rules are those of vLLM 0.32."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outrider.model_files.layout import CONFIG, read_stated_config
from outrider.models.head_layout import AUX_LAYERS_KEY, FORMAT_KEY, to_original_layout, with_sliding_window
from outrider.models.mtp_layout import MTP_FORMAT_KEY
from outrider.names import MODEL
from outrider.speculative.drafters.eagle import EAGLE
from outrider.speculative.registry import find_drafts

_SPECULATIVE_TOKENS = 3
_METHOD_NAMES = ("eagle-", "eagle3", "dflash", "dspark")  # in a path, these override the method draft_model


def describe_for_vllm(folder: Path, target: Mapping[str, Any] | None) -> str:
    """`target` is a target replica's status, if one is up."""
    if not (folder / CONFIG).is_file():
        return "vLLM cannot run this draft: it is a GGUF file. The learned versions are safetensors folders."
    folder = folder.absolute()
    [drafter] = find_drafts([folder])
    if MTP_FORMAT_KEY in read_stated_config(folder):
        return (
            "vLLM cannot run this draft: it is the target's MTP layer, trained further, and vLLM reads that layer from "
            "a whole checkpoint. Its tensors have the names of those that they replace there."
        )
    if drafter not in (MODEL, EAGLE):
        return f"vLLM cannot run this draft: its {drafter} method is another network. It runs model and eagle drafts."
    config = read_stated_config(folder) if drafter == MODEL else with_sliding_window(to_original_layout(folder))
    if drafter == EAGLE and (obstacle := _find_obstacle(config, target)):
        return f"vLLM cannot run this draft: {obstacle}."

    method = "draft_model" if drafter == MODEL else "eagle3"
    option = {"method": method, "model": str(folder), "num_speculative_tokens": _SPECULATIVE_TOKENS}
    if drafter == MODEL and target and config.get("vocab_size") != target["vocab_size"]:
        option["use_heterogeneous_vocab"] = True  # the same tokenizer, padded to another size
    words = ["--speculative-config", json.dumps(option)]
    if FORMAT_KEY in config:
        # For the head's window, vLLM would manage each layer's cache apart, and pad them all to the largest.
        words.append("--disable-hybrid-kv-cache-manager")
    lines = [f"For vLLM: {shlex.join(words)}"]
    if drafter == MODEL and (name := next((name for name in _METHOD_NAMES if name in str(folder).lower()), None)):
        lines.append(f"Move the folder first: vLLM takes any path with {name!r} in it for a head.")
    if target is None:
        lines.append("No target is up, so this was not checked against the target's sizes.")
    elif type(limit := config.get("max_position_embeddings")) is int and limit < target["max_model_len"]:
        lines.append(f"vLLM may stop drafting for a whole batch while one request in it is past {limit:,} tokens.")
    return "\n".join(lines)


def _find_obstacle(head: Mapping[str, Any], target: Mapping[str, Any] | None) -> str | None:
    layers = head.get(AUX_LAYERS_KEY) or []
    if head.get("model_type", "llama") != "llama":
        return "the head's layer is not of the type llama"
    if len(set(layers)) < len(layers):
        return "the head reads one of the target's layers twice, and vLLM gives each once"
    if target and target["num_layers"] in layers:
        return "the head reads the target's last hidden state after its norm, and vLLM gives it before"
    return None
