"""Tiny Qwen3.5 checkpoints with an MTP layer, which transformers does not write, and that layer's published formula."""

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import silu

from outrider.models.checkpoint import Checkpoint
from outrider.speculative.heads.mtp_weights import MtpWeights
from tests import tiny
from tests.architectures import build_architecture
from tests.heads import hidden_states, write_head

WIDTH, HEADS, KV_HEADS, DIM, ROTATED, THETA, EXPERTS, TOP_K = 64, 4, 2, 32, 8, 500.0, 6, 2
LAYER = "mtp.layers.0"
# The architecture, and whether the experts are stored as one stack.
KINDS = {"dense": ("qwen3.5", False), "experts": ("qwen3.5-moe", False), "stacked": ("qwen3.5-moe", True)}


def random_layer(kind, seed=0):
    def mlp(name, size):
        return {f"{name}.{part}_proj": (size, WIDTH) for part in ("gate", "up")} | {f"{name}.down_proj": (WIDTH, size)}

    own = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    own |= {"self_attn.q_proj": (2 * HEADS * DIM, WIDTH), "self_attn.o_proj": (WIDTH, HEADS * DIM)}
    own |= {f"self_attn.{part}_proj": (KV_HEADS * DIM, WIDTH) for part in "kv"}
    own |= {f"self_attn.{part}_norm": (DIM,) for part in "qk"}
    if kind == "dense":
        own |= mlp("mlp", 96)
    else:
        own |= mlp("mlp.shared_expert", 48) | {"mlp.shared_expert_gate": (1, WIDTH), "mlp.gate": (EXPERTS, WIDTH)}
        for index in range(EXPERTS):
            own |= mlp(f"mlp.experts.{index}", 40)
    shapes = {f"{LAYER}.{name}": shape for name, shape in own.items()} | {"mtp.fc": (WIDTH, 2 * WIDTH)}
    shapes |= {f"mtp.{name}": (WIDTH,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    torch.manual_seed(seed)
    return {
        f"{name}.weight": (torch.randn(shape) * (shape[1] ** -0.5 if len(shape) == 2 else 0.4)).bfloat16()
        for name, shape in shapes.items()
    }


def write_with_mtp(folder, kind="dense", *, is_forgetful=False, **overrides):
    """The next token of a target that `is_forgetful` depends on the last alone."""
    (architecture, is_stacked), tensors = KINDS[kind], random_layer(kind)
    model = build_architecture(architecture, **overrides)
    for name, tensor in model.state_dict().items():
        if is_forgetful and name.endswith(("o_proj.weight", "out_proj.weight")):
            tensor.zero_()
    if is_stacked:
        gate, up, down = (
            torch.stack([tensors.pop(f"{LAYER}.mlp.experts.{index}.{part}_proj.weight") for index in range(EXPERTS)])
            for part in ("gate", "up", "down")
        )
        tensors |= {
            f"{LAYER}.mlp.experts.gate_up_proj": torch.cat([gate, up], 1),
            f"{LAYER}.mlp.experts.down_proj": down,
        }
    return change_tensors(tiny.save(model, folder), tensors)


def write_version(folder, target, tensors, **fields):
    content = MtpWeights(Checkpoint(target)).head.content | fields
    return write_head(folder, content, {key: value for key, value in tensors.items() if ".experts." not in key})


def change_tensors(folder, changes):
    """A tensor that is given as None is left out."""
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()} | changes
    kept = {key: value for key, value in tensors.items() if value is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def mtp_logits(tensors, target, tokens, draft_tokens, mistake=None, states=None):
    """Returns the logits after `tokens` and `draft_tokens`. It recomputes the whole sequence for each draft token.

    `states` stand in for the last hidden states that transformers gives.
    """
    weights = {key.removesuffix(".weight"): value.float() for key, value in tensors.items()}
    stored = load_file(target / "model.safetensors")
    embedding = next(value for key, value in stored.items() if key.endswith("embed_tokens.weight")).float()

    def norm(rows, name):
        return rows / (rows.square().mean(-1, keepdim=True) + 1e-6).sqrt() * (1 + weights[name])

    def linear(rows, name):
        return rows @ weights[name].T

    def mlp(rows, name):
        return linear(silu(linear(rows, f"{name}.gate_proj")) * linear(rows, f"{name}.up_proj"), f"{name}.down_proj")

    def rotate(heads):
        angles = torch.arange(len(heads))[:, None, None] * THETA ** (-torch.arange(0, ROTATED, 2) / ROTATED)
        turned = torch.complex(*heads[..., :ROTATED].chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, heads[..., ROTATED:]], -1)

    def attend(rows, name):
        """For the last row."""
        queries, gates = linear(rows, f"{name}.q_proj").view(-1, HEADS, 2 * DIM).chunk(2, -1)
        keys, values = (linear(rows, f"{name}.{part}_proj").view(-1, KV_HEADS, DIM) for part in "kv")
        queries, keys = rotate(norm(queries, f"{name}.q_norm")), rotate(norm(keys, f"{name}.k_norm"))
        outputs = [
            (keys[:, group] @ queries[-1, head] / DIM**0.5).softmax(0) @ values[:, group] * gates[-1, head].sigmoid()
            for head in range(HEADS)
            for group in [head // (HEADS // KV_HEADS)]
        ]
        return linear(torch.cat(outputs), f"{name}.o_proj")

    def feed_forward(row, name):
        if f"{name}.gate" not in weights:
            return mlp(row, name)
        shares, chosen = linear(row, f"{name}.gate").softmax(0).topk(TOP_K)
        routed = sum(share * mlp(row, f"{name}.experts.{index}") for share, index in zip(shares, chosen, strict=True))
        shared = mlp(row, f"{name}.shared_expert") * linear(row, f"{name}.shared_expert_gate").sigmoid()
        return routed / shares.sum() + shared

    def run_layer(ids, states):
        parts = [norm(embedding[ids], "mtp.pre_fc_norm_embedding"), norm(states, "mtp.pre_fc_norm_hidden")]
        rows = linear(torch.cat(parts[::-1] if mistake == "state first" else parts, 1), "mtp.fc")
        row = rows[-1] + attend(norm(rows, f"{LAYER}.input_layernorm"), f"{LAYER}.self_attn")
        return row + feed_forward(norm(row, f"{LAYER}.post_attention_layernorm"), f"{LAYER}.mlp")

    ids, states = tokens[1:], hidden_states(target, tokens[:-1])[-1] if states is None else states[: len(tokens) - 1]
    for token in draft_tokens:
        row = run_layer(ids, states)
        fed_back = row if mistake == "fed back before its norm" else norm(row, "mtp.norm")
        ids, states = [*ids, token], torch.cat([states, fed_back[None]])
    return stored.get("lm_head.weight", embedding).float() @ norm(run_layer(ids, states), "mtp.norm")
