"""Tiny checkpoints, and an archive of the GGUF files that llama.cpp's converter made of them.

The weights follow from their names, so a test can write a checkpoint again. They repeat, so the archive is small.
"""

import hashlib
import tarfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny
from tests.architectures import ARCHITECTURES, MULTIMODAL

ARCHIVE = Path(__file__).with_name("files.tar.xz")
_CYCLE = (torch.tensor(list(hashlib.shake_128(b"weights").digest(509))) // 2 - 64) / 256  # exact in bfloat16
_YARN = ARCHITECTURES["ministral3"][1]["rope_parameters"]
# A file cannot hold some settings, so these are as in the published models. Experts have whole blocks of 32.
_CHANGES = {
    "gemma2": {"layer_types": None, "query_pre_attn_scalar": 24, "final_logit_softcapping": 3.0},
    "gemma3": {"layer_types": None, "query_pre_attn_scalar": 24, "num_hidden_layers": 6},
    "gemma4-moe": {"moe_intermediate_size": 32},
    "gpt-oss": {"swiglu_limit": 7.0},
    "ministral3": {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "mixtral": {"sliding_window": None},
    "qwen3-moe": {"mlp_only_layers": [], "norm_topk_prob": True, "moe_intermediate_size": 32, "attention_bias": True},
    "qwen3.5": {"linear_value_head_dim": 32, "mtp_num_hidden_layers": 1},
    "qwen3.5-moe": {"moe_intermediate_size": 32, "mtp_num_hidden_layers": 1},
}
FUSED = {"qwen3.5-moe-fused": "qwen3.5-moe", "qwen3-moe-fused": "qwen3-moe", "mixtral-fused": "mixtral"}
CASES = [*ARCHITECTURES, "qwen3-vl", *FUSED]


def write_case(folder, case):
    name = FUSED.get(case, case)
    if name == "qwen3-vl":
        (family, settings), parts = MULTIMODAL["qwen3_vl"]
        config = AutoConfig.for_model("qwen3_vl", text_config=tiny.build_config(family, **settings).to_dict(), **parts)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        family, settings = ARCHITECTURES[name]
        model = AutoModelForCausalLM.from_config(
            config := tiny.build_config(family, **settings | _CHANGES.get(name, {}))
        )
    for key, tensor in sorted(model.state_dict().items()):
        tensor.copy_(_make_values(key, tensor.shape))
    tiny.save(model, folder)
    if getattr(config, "mtp_num_hidden_layers", 0):
        _add_mtp_layer(folder / "model.safetensors", config)
    return folder


def extract(root):
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            (root / member.name).write_bytes(archive.extractfile(member).read())
    return root


def _make_values(key, shape):
    values = _CYCLE[(zlib.crc32(key.encode()) + torch.arange(shape.numel())) % len(_CYCLE)].view(shape)
    return 8 * values - 3 if key.endswith("A_log") else values + 0.5 * (len(shape) == 1)


def _add_mtp_layer(path, config):
    """transformers has no class for it. It has the tensors of a full layer, and four more."""
    tensors, width = {key: value.clone() for key, value in load_file(path).items()}, config.hidden_size
    full = f".layers.{config.layer_types.index('full_attention')}."
    shapes = {f"mtp.layers.0.{key.partition(full)[2]}": value.shape for key, value in tensors.items() if full in key}
    shapes |= {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["mtp.fc.weight"] = width, 2 * width
    tensors |= {key: _make_values(key, torch.Size(shape)).bfloat16() for key, shape in shapes.items()}
    save_file(tensors, path, {"format": "pt"})
