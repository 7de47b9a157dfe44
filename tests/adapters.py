"""Random LoRA adapters in PEFT's format, and the models that merging them gives."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests import tiny

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."


def write_adapter(folder, base, targets=".*", rank=4, seed=1, *, scales=None, loader=AutoModelForCausalLM, **options):
    """Adapts the linear modules that match `targets`. Returns the folder, which has the merged model in `merged`.

    `scales` has the rank and the scale of modules by their names' ends, where `options` say that those differ.
    """
    model = loader.from_pretrained(base, dtype=torch.float32)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # a tied embedding is not adapted
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and re.fullmatch(targets, name):
            own, scale = next((pair for end, pair in (scales or {}).items() if name.endswith(end)), (rank, 2))
            shapes = (own, module.in_features), (module.out_features, own)
            a, b = (0.1 * torch.randn(shape, generator=generator) for shape in shapes)
            tensors |= {f"{PREFIX}{name}.lora_A.weight": a, f"{PREFIX}{name}.lora_B.weight": b}
            module.weight.data += scale * b @ a
    tiny.save(model, folder / "merged", torch.float32)
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets} | options
    (folder / CONFIG).write_text(json.dumps(config))
    return folder


def write_two_adapters(folder, base):
    """They differ in rank and in targets. The second is the only one with a rank that is odd, or above a tile's."""
    return {
        "sql": write_adapter(folder / "sql", base),
        "team/chat": write_adapter(folder / "chat", base, r".*\.(q|v|qkv|down|out)_proj", rank=19, seed=2),
    }


def edit_adapter(folder, change_tensors=None, **options):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | options))
    if change_tensors:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
        save_file(change_tensors(tensors), folder / WEIGHTS)
    return folder
