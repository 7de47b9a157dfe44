"""A tiny model with a matrix in each quantized format. Its folder holds their dequantized values, for transformers."""

import json
import re

from outrider.models.linear_weight import LinearWeight
from outrider.models.weight_format import WeightFormat
from tests import tiny
from tests.quantized import random_weight

# For layers 0 and 1; any later one is dense. Neighbours of one format are stacked, and those of two are not.
FORMATS = {
    "q_proj": ("Q4_K", "uint4"),
    "k_proj": ("Q4_K", "uint4"),
    "v_proj": ("Q5_K", "uint4"),
    "o_proj": ("Q5_0", "int8"),
    "gate_proj": ("MXFP4", "Q4_0"),
    "up_proj": ("MXFP4", "Q8_0"),
    "down_proj": ("fp8", "uint8"),
    "embed_tokens": ("Q6_K",),
}
MARK = "seed.json"


def create_weight(module, out_features, in_features, seed):
    """Returns None for a module that is dense."""
    name, layer = module.rpartition(".")[2], int((re.findall(r"\d+", module) or [0])[0])
    if layer >= len(FORMATS.get(name, ())):
        return None
    seed = 100 * seed + 10 * layer + list(FORMATS).index(name)
    return random_weight(WeightFormat(FORMATS[name][layer]), out_features, in_features, 32, seed)


def write_dequantized(folder, seed=0, is_marked=True, **sizes):
    """Qwen2 has biases."""
    model = tiny.build_model("qwen2", tie_word_embeddings=True, **sizes)
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in FORMATS and (weight := create_weight(name, *module.weight.shape, seed)):
            module.weight.data.copy_(weight.dequantize().data)
    tiny.save(model, folder, model.dtype)
    if is_marked:
        (folder / MARK).write_text(json.dumps(seed))
    return folder


def read_quantized(checkpoint, module, out_features, in_features, split):
    """Stands in for `Checkpoint.read_linear`, and reads a marked folder as a quantized file would be read."""
    mark = checkpoint.folder / MARK
    if mark.exists() and (weight := create_weight(module, out_features, in_features, json.loads(mark.read_text()))):
        return checkpoint.shard.narrow_weight(weight, split)
    return LinearWeight.dense(checkpoint.read(f"{module}.weight", out_features, in_features, split=split))
