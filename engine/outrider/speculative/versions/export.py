"""Rewrites an EAGLE-3 head in either published layout, so that vLLM computes with it what Outrider does."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from outrider.model_files.layout import CONFIG, SINGLE_FILE, shard_index, weight_files
from outrider.models.config_reader import read_hf_config
from outrider.models.head_layout import (
    AUX_LAYERS_KEY,
    OUTER_KEYS,
    as_layer_config,
    to_original_layout,
    with_sliding_window,
)
from outrider.models.tensor_files import TensorFiles
from outrider.speculative.heads.checkpoint import original_name

_SPECULATIVE_TOKENS = 3


def rewrite_as_original(folder: Path) -> None:
    content, tensors = _read_head(folder)
    # vLLM does not read the number of layers from their list.
    counts = {"num_aux_hidden_states": len(content[AUX_LAYERS_KEY])} if AUX_LAYERS_KEY in content else {}
    _write_head(folder, content | counts | {"architectures": ["LlamaForCausalLMEagle3"]}, tensors)


def rewrite_as_speculators(folder: Path, target: str) -> None:
    content, tensors = _read_head(folder)
    outer = {key: content.pop(key) for key in OUTER_KEYS if key in content}
    layer = read_hf_config(folder, as_layer_config(content)).to_diff_dict()  # here vLLM fills in no defaults
    if AUX_LAYERS_KEY in outer:
        layer["num_aux_hidden_states"] = len(outer[AUX_LAYERS_KEY])
    method = {"proposal_type": "greedy", "speculative_tokens": _SPECULATIVE_TOKENS}
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [method],
            "verifier": {"name_or_path": target, "architectures": []},
        },
        "norm_before_residual": False,  # spelled out, because vLLM takes its absence for true
        **outer,
        "transformer_layer_config": layer,
    }
    _write_head(folder, config, {key.replace("midlayer.", "layers.0."): value for key, value in tensors.items()})


def _read_head(folder: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Returns the config and the tensors in the original layout, without what vLLM would refuse or misread."""
    stated: dict[str, Any] = {"model_type": "llama"} | with_sliding_window(to_original_layout(folder))
    content = {key: value for key, value in stated.items() if value is not None or key not in OUTER_KEYS}
    stored = {original_name(key): value for key, value in TensorFiles(folder).read_all().items()}
    tensors = {key: value.clone() for key, value in stored.items() if not key.startswith("verifier_")}

    # In vLLM, a nested list names the layers' inputs. Here it names their outputs.
    nested = (content.pop("eagle_config", None) or {}).get(AUX_LAYERS_KEY) or []
    if layers := content.pop(AUX_LAYERS_KEY, None) or [layer + 1 for layer in nested]:
        # vLLM joins the hidden states in the target's order, whatever the list's.
        order = sorted(range(len(layers)), key=layers.__getitem__)
        content[AUX_LAYERS_KEY] = sorted(layers)
        parts = tensors["fc.weight"].chunk(len(layers), 1)
        tensors["fc.weight"] = torch.cat([parts[index] for index in order], 1)

    # vLLM has no place for d2t in a head with the whole vocabulary.
    if "d2t" in tensors and len(tensors["d2t"]) == content.get("vocab_size"):
        ids = tensors.pop("d2t") + torch.arange(content["vocab_size"])
        tensors["lm_head.weight"] = tensors["lm_head.weight"][ids.argsort()]
        tensors.pop("t2d", None)
    return content, tensors


def _write_head(folder: Path, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    for old in filter(None, [shard_index(folder), *weight_files(folder)]):
        old.unlink()
    save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config, indent=1))
