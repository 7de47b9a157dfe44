"""A checkpoint as transformers' causal model, from the tensors that serve, so that no rules of its own pick files."""

from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from outrider.model_files.gguf.model import is_gguf
from outrider.model_files.layout import QUANTIZATION_KEYS, read_stated_config, without_file_names
from outrider.models.checkpoint import Checkpoint
from outrider.models.config import MoeSpec
from outrider.models.config_reader import read_hf_config
from outrider.models.fallback.modules import load_modules
from outrider.models.families.base import is_multimodal, text_settings

_CAUSAL_TYPES = {"qwen3_vl_text": "qwen3"}  # for the text decoders that have no causal class of their own


def state_causal_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the config.json of its text decoder alone, without quantization."""
    source = checkpoint.folder
    config = dict(read_stated_config(source) if is_gguf(source) else PreTrainedConfig.get_config_dict(source)[0])
    if is_wrapped := is_multimodal(config) and not checkpoint.config.transformers_class:
        outer = {"eos_token_id": config["eos_token_id"]} if config.get("eos_token_id") is not None else {}
        config = {**text_settings(config), **outer, "tie_word_embeddings": checkpoint.config.ties_embeddings}
    if is_wrapped or checkpoint.config.model_type in _CAUSAL_TYPES:
        config["model_type"] = _find_type(checkpoint)
        config["architectures"] = [_find_class(checkpoint, config).__name__]
    for key in ("_commit_hash", *QUANTIZATION_KEYS):
        config.pop(key, None)
    return without_file_names(config)


def load_causal_model(checkpoint: Checkpoint, attention: str) -> Any:
    """In float32, and dequantized."""
    if checkpoint.config.transformers_class:  # it trains with its own attention
        hf_config = read_hf_config(checkpoint.folder)
        return load_modules(hf_config, checkpoint.read_by_stored_name(), torch.float32, checkpoint.name)
    config = state_causal_config(checkpoint) | {"model_type": _find_type(checkpoint)}
    return _find_class(checkpoint, config).from_pretrained(
        None,
        config=read_hf_config(checkpoint.folder, config),
        state_dict=_read_tensors(checkpoint),
        dtype=torch.float32,
        attn_implementation=attention,
    )


def _find_type(checkpoint: Checkpoint) -> str:
    """It may not be the stated one: transformers reads a Mistral that has `layer_types` as a Ministral."""
    return _CAUSAL_TYPES.get(checkpoint.config.model_type, checkpoint.config.model_type)


def _find_class(checkpoint: Checkpoint, config: dict[str, Any]) -> Any:
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(read_hf_config(checkpoint.folder, config))]


def _read_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    mixtures = {
        f"model.layers.{index}.{layer.moe.experts_module}": layer.moe
        for index, layer in enumerate(checkpoint.config.layers)
        if layer.moe
    }
    tensors = checkpoint.read_all(but=tuple(f"{module}." for module in mixtures))
    for module, spec in mixtures.items():
        tensors |= _stack_experts(checkpoint, module, spec)
    return tensors


def _stack_experts(checkpoint: Checkpoint, module: str, spec: MoeSpec) -> dict[str, Tensor]:
    """transformers holds them in two stacks, however they were stored."""

    def fuse(gate: Any, up: Any) -> Tensor:
        return torch.stack([gate, up], 1).flatten(0, 1) if spec.is_interleaved else torch.cat([gate, up])

    experts = []
    for stored in checkpoint.read_experts(module, spec, checkpoint.config.hidden_size):
        gate, up, down = (part.dequantize() for part in stored)
        own = {"gate_up_proj": fuse(gate.data.float(), up.data.float()), "down_proj": down.data.float()}
        own = {name: matrix.T if spec.is_interleaved else matrix for name, matrix in own.items()}
        if down.bias is not None:
            own |= {"gate_up_proj_bias": fuse(gate.bias, up.bias), "down_proj_bias": down.bias}
        experts.append(own)
    return {f"{module}.{name}": torch.stack([each[name] for each in experts]) for name in experts[0]}
