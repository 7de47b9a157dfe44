"""Checkpoints of real models' shapes with no download: sparse files, whose weights are drawn as they are read.

Two unrelated random models never agree, and then `auto` drafts nothing. So every model here has the same embedding and
output layer, and its layers add a little noise of their own. A draft then gets about three tokens in four right.
"""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from unittest import mock

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from outrider.models.checkpoint import Checkpoint
from outrider.models.config import ModelConfig
from outrider.models.dummy_weights import RandomWeights

_SIZE_NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
LOGIT_SPREAD = 10  # gives the likeliest of 128,256 tokens about two thirds of the probability
_LAYER_SCALE = 0.025  # of each block's addition to the residual stream


def llama_config(*sizes: int) -> LlamaConfig:
    return LlamaConfig(**dict(zip(_SIZE_NAMES.split(), sizes, strict=True)), max_position_embeddings=16384)


LLAMA_8B = llama_config(128256, 4096, 14336, 32, 32, 8)
LLAMA_1B = llama_config(128256, 2048, 8192, 16, 32, 8)


def list_shapes(config: LlamaConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {key: tensor.shape for key, tensor in AutoModelForCausalLM.from_config(config).state_dict().items()}


def write_checkpoint(folder: Path, config: LlamaConfig) -> Path:
    config.save_pretrained(folder)
    vocabulary = {f"{token} ": token for token in range(config.vocab_size)}
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "0 "))).save_pretrained(folder)
    header, end = {}, 0
    for key, shape in list_shapes(config).items():
        start, end = end, end + 2 * prod(shape)
        header[key] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + end)
    return folder


def draw_weight(config: ModelConfig, device: str, shared_width: int, key: str, *shape: int) -> torch.Tensor:
    """`shared_width` must divide each model's hidden size."""
    draw = RandomWeights(config, device).read
    if key in ("model.embed_tokens.weight", "lm_head.weight"):
        copies = shape[1] // shared_width
        scale = LOGIT_SPREAD / copies if key == "lm_head.weight" else shared_width**0.5
        return draw(key, shape[0], shared_width).mul_(scale).bfloat16().repeat(1, copies)
    if key == "model.norm.weight":
        return torch.ones(shape, device=device)
    return draw(key, *shape).mul_(_LAYER_SCALE if "o_proj" in key or "down_proj" in key else 1)


@contextmanager
def drawing_weights(device: str, shared_width: int) -> Iterator[None]:
    """Within it, checkpoints give the weights of `draw_weight`."""

    def read(checkpoint: Checkpoint, key: str, *shape: int, split: int | None = None) -> torch.Tensor:
        return draw_weight(checkpoint.config, device, shared_width, key, *shape)

    with mock.patch.object(Checkpoint, "read", read):
        yield
