"""Random heads for the tiny models, written as their authors publish them, and a plain EAGLE-3 to compare with."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm, silu

from outrider.models.config_reader import read_config
from outrider.speculative.registry import DRAFTERS
from tests import tiny
from tests.engine.rig import oracle

WIDTH, HEADS, KV_HEADS, DIM, INNER, DRAFT_VOCAB_SIZE = 64, 4, 2, 16, 96, 200
LAYER = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "vocab_size": tiny.VOCAB_SIZE,
}
SHAPES = {
    "fc": (WIDTH, 3 * WIDTH),
    "midlayer.self_attn.q_proj": (HEADS * DIM, 2 * WIDTH),
    "midlayer.self_attn.k_proj": (KV_HEADS * DIM, 2 * WIDTH),
    "midlayer.self_attn.v_proj": (KV_HEADS * DIM, 2 * WIDTH),
    "midlayer.self_attn.o_proj": (WIDTH, HEADS * DIM),
    "midlayer.mlp.gate_proj": (INNER, WIDTH),
    "midlayer.mlp.up_proj": (INNER, WIDTH),
    "midlayer.mlp.down_proj": (WIDTH, INNER),
    "midlayer.hidden_norm": (WIDTH,),
    "midlayer.input_layernorm": (WIDTH,),
    "midlayer.post_attention_layernorm": (WIDTH,),
    "norm": (WIDTH,),
    "lm_head": (DRAFT_VOCAB_SIZE, WIDTH),
}


def write_head(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def random_tensors(shapes, seed):
    torch.manual_seed(seed)
    return {
        key: (torch.randn(shape) * shape[1] ** -0.5 if len(shape) == 2 else 1 + 0.2 * torch.randn(shape)).bfloat16()
        for key, shape in shapes.items()
    }


def write_eagle(folder, layout="original", seed=0, tensors=(), **fields):
    """A tensor that is given as None is left out."""
    own = random_tensors({f"{name}.weight": shape for name, shape in SHAPES.items()}, seed)
    ids = torch.randperm(tiny.VOCAB_SIZE)[:DRAFT_VOCAB_SIZE].sort().values
    own |= {"d2t": ids - torch.arange(DRAFT_VOCAB_SIZE), "t2d": torch.isin(torch.arange(tiny.VOCAB_SIZE), ids)}
    config = LAYER | {"architectures": ["LlamaForCausalLM"]}
    if layout == "speculators":
        own = {key.replace("midlayer", "layers.0"): value for key, value in own.items()}
        own["embed_tokens.weight"] = torch.randn(tiny.VOCAB_SIZE, WIDTH).bfloat16()
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER, "fc_norm": False}
    kept = {key: value for key, value in (own | dict(tensors)).items() if value is not None}
    return write_head(folder, config | {"draft_vocab_size": DRAFT_VOCAB_SIZE} | fields, kept)


def write_own_head(folder, drafter, target, seed=0):
    head = DRAFTERS[drafter].design_head(read_config(target))
    return write_head(folder, head.content, random_tensors(head.shapes(), seed))


def hidden_states(target, tokens):
    """Entry i enters layer i. The last is the output, normed."""
    with torch.no_grad():
        return [rows[0] for rows in oracle(target)(torch.tensor([tokens]), output_hidden_states=True).hidden_states]


def eagle_logits(folder, target, tokens, draft_tokens, aux_layers, norm_before_residual=False):
    """Returns logits by target id, after `tokens` and `draft_tokens`. It recomputes the sequence for each token."""
    stored = load_file(folder / "model.safetensors")
    weights = {key.replace("layers.0", "midlayer").removesuffix(".weight"): value for key, value in stored.items()}
    embedding = weights.get("embed_tokens", oracle(target).model.embed_tokens.weight.detach()).float()

    def norm(rows, name):
        return rms_norm(rows, (WIDTH,), weights[name].float(), 1e-5)

    def linear(rows, name):
        return rows @ weights[name].float().T

    def rotate(heads):
        angles = torch.arange(heads.shape[1])[:, None] * 10_000 ** (-torch.arange(0, DIM, 2) / DIM)
        turned = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def layer(ids, states):
        normed = norm(states, "midlayer.hidden_norm")
        both = torch.cat([norm(embedding[ids], "midlayer.input_layernorm"), normed], 1)
        q, k, v = (linear(both, f"midlayer.self_attn.{x}_proj").view(len(ids), -1, DIM).transpose(0, 1) for x in "qkv")
        k, v = (part.repeat_interleave(HEADS // KV_HEADS, 0) for part in (k, v))
        scores = rotate(q) @ rotate(k).mT / DIM**0.5 + torch.full((len(ids), len(ids)), -torch.inf).triu(1)
        attended = (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)
        hidden = (normed if norm_before_residual else states) + linear(attended, "midlayer.self_attn.o_proj")
        inner = norm(hidden, "midlayer.post_attention_layernorm")
        inner = silu(linear(inner, "midlayer.mlp.gate_proj")) * linear(inner, "midlayer.mlp.up_proj")
        return hidden + linear(inner, "midlayer.mlp.down_proj")

    features, ids = hidden_states(target, tokens[:-1]), tokens[1:]
    states = linear(torch.cat([features[index] for index in aux_layers], 1), "fc")
    for token in draft_tokens:
        ids, states = [*ids, token], torch.cat([states, layer(ids, states)[-1:]])
    logits = torch.full((tiny.VOCAB_SIZE,), -torch.inf)
    logits[weights["d2t"] + torch.arange(DRAFT_VOCAB_SIZE)] = linear(norm(layer(ids, states)[-1], "norm"), "lm_head")
    return logits
