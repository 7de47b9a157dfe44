"""The tensors that a GGUF model must have, their names in transformers, and what the converter did to them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from outrider.model_files.gguf.families import FULL, LINEAR

EMBEDDING, OUTPUT_LAYER = "token_embd.weight", "output.weight"
ATTENTION_MODULES = ("attn_q", "attn_k", "attn_v", "attn_output")
MLP_MODULES = ("ffn_gate", "ffn_up", "ffn_down")
EXPERT = "{}"  # stands for the expert's number in a key
_QWEN35 = ("qwen3_5_text", "qwen3_5_moe_text")
_ADDS_ONE_TO_NORMS = ("gemma2", "gemma3_text", *_QWEN35)
# The router's module and the experts', where they are not mlp.gate and mlp.experts.
_MOE_MODULES = {
    "gemma4_text": ("router.proj", "experts"),
    "gpt_oss": ("mlp.router", "mlp.experts"),
    "granitemoe": ("block_sparse_moe.router", "block_sparse_moe.experts"),
}


class Reordering(NamedTuple):
    """From `start` on, transformers' features are [any, outer, inner, run], and the file's [any, inner, outer, run]."""

    outer: int
    inner: int
    run: int = 1
    start: int = 0
    is_of_inputs: bool = False


class Expected(NamedTuple):
    key: str
    shape: tuple[int, ...]  # in transformers. For a key with EXPERT, it starts with the number of experts.
    reordering: Reordering | None = None
    offset: float = 0.0  # that the converter added
    is_negative_exp: bool = False  # whether the file holds -exp(x)
    is_optional: bool = False


_Listed = Iterator[tuple[str, Expected]]  # each with its GGUF name


def list_tensors(config: Mapping[str, Any], *, interleaves_rope: bool) -> dict[str, Expected]:
    """By GGUF name."""
    listing = _Listing(config, interleaves_rope)
    tensors, num_layers = dict(listing.list_outside_layers()), config["num_hidden_layers"]
    for layer in range(num_layers + config.get("mtp_num_hidden_layers", 0)):
        prefix = f"model.layers.{layer}" if layer < num_layers else f"mtp.layers.{layer - num_layers}"
        for name, each in listing.list_layer(layer):
            tensors[f"blk.{layer}.{name}"] = each._replace(key=f"{prefix}.{each.key}")
    return tensors


class _Listing:
    def __init__(self, config: Mapping[str, Any], interleaves_rope: bool) -> None:
        self._config, self._interleaves_rope = config, interleaves_rope
        self._kind, self._hidden, self._num_layers = (
            config["model_type"],
            config["hidden_size"],
            config["num_hidden_layers"],
        )
        self._layer_input = config.get("hidden_size_per_layer_input", 0)

    def list_outside_layers(self) -> _Listed:
        hidden, vocab_size, width = self._hidden, self._config["vocab_size"], self._layer_input * self._num_layers
        yield EMBEDDING, Expected("model.embed_tokens.weight", (vocab_size, hidden))
        yield self._norm("output_norm", "model.norm")
        if not self._config["tie_word_embeddings"]:
            yield OUTPUT_LAYER, Expected("lm_head.weight", (vocab_size, hidden))
        if width:
            yield from _linear("per_layer_token_embd", "model.embed_tokens_per_layer", (vocab_size, width))
            yield from _linear("per_layer_model_proj", "model.per_layer_model_projection", (width, hidden))
            yield self._norm("per_layer_proj_norm", "model.per_layer_projection_norm", self._layer_input)
        if self._config.get("mtp_num_hidden_layers"):
            block = f"blk.{self._num_layers}.nextn"
            yield from _linear(f"{block}.eh_proj", "mtp.fc", (hidden, 2 * hidden))
            yield self._norm(f"{block}.enorm", "mtp.pre_fc_norm_embedding")
            yield self._norm(f"{block}.hnorm", "mtp.pre_fc_norm_hidden")
            yield self._norm(f"{block}.shared_head_norm", "mtp.norm")

    def list_layer(self, layer: int) -> _Listed:
        """The names start after the layer's number."""
        config, kind, hidden = self._config, self._kind, self._hidden
        layer_type = config["layer_types"][layer] if "layer_types" in config and layer < self._num_layers else FULL
        shares_kv = self._num_layers - config.get("num_kv_shared_layers", 0) <= layer < self._num_layers
        yield self._norm("attn_norm", "input_layernorm")
        yield from (
            self._list_delta_net() if layer_type == LINEAR else self._list_attention(layer, layer_type, shares_kv)
        )
        is_named_as_in_gemma = kind.startswith("gemma") or kind in ("gpt_oss", *_QWEN35)
        yield self._norm("post_attention_norm" if is_named_as_in_gemma else "ffn_norm", "post_attention_layernorm")
        if kind.startswith("gemma"):
            yield self._norm("ffn_norm", "pre_feedforward_layernorm")
            yield self._norm("post_ffw_norm", "post_feedforward_layernorm")
        if num_experts := config.get("num_experts") or config.get("num_local_experts"):
            yield from self._list_experts(num_experts)
        if kind == "phi3":
            yield from _linear("ffn_up", "mlp.gate_up_proj", (2 * config["intermediate_size"], hidden))
            yield from _linear("ffn_down", "mlp.down_proj", (hidden, config["intermediate_size"]))
        elif kind == "gemma4_text" or not num_experts:
            size = config["intermediate_size"] * (1 + (shares_kv and config["use_double_wide_mlp"]))
            yield from self._list_mlp("", "mlp", size, bias=config.get("mlp_bias", False))
        if kind == "gemma4_text":
            yield "layer_output_scale.weight", Expected("layer_scalar", (1,))
        if self._layer_input:
            yield from _linear("inp_gate", "per_layer_input_gate", (self._layer_input, hidden))
            yield from _linear("proj", "per_layer_projection", (hidden, self._layer_input))
            yield self._norm("post_norm", "post_per_layer_input_norm")

    def _list_attention(self, layer: int, layer_type: str, shares_kv: bool) -> _Listed:
        config = {**self._config, **self._config.get("per_layer_config", {}).get(str(layer), {})}
        kind, hidden, head_dim = self._kind, self._hidden, config["head_dim"]
        queries, keys = head_dim * config["num_attention_heads"], head_dim * config["num_key_value_heads"]
        bias, pairs = (
            config.get("attention_bias", False),
            Reordering(2, head_dim // 2) if self._interleaves_rope else None,
        )
        qkv_bias, has_norms = bias or kind == "qwen2", kind.startswith(("qwen3", "gemma3", "gemma4"))
        if kind == "phi3":
            yield from _linear("attn_qkv", "self_attn.qkv_proj", (queries + 2 * keys, hidden))
        else:
            yield from _linear(
                "attn_q", "self_attn.q_proj", (queries * (1 + (kind in _QWEN35)), hidden), qkv_bias, pairs
            )
            own = [*_linear("attn_k", "self_attn.k_proj", (keys, hidden), qkv_bias, pairs)]
            if not (config.get("attention_k_eq_v") and layer_type == FULL):
                own += _linear("attn_v", "self_attn.v_proj", (keys, hidden), qkv_bias)
            if has_norms:
                yield self._norm("attn_q_norm", "self_attn.q_norm", head_dim)
                own.append(self._norm("attn_k_norm", "self_attn.k_norm", head_dim))
            yield from ((name, each._replace(is_optional=True) if shares_kv else each) for name, each in own)
        yield from _linear("attn_output", "self_attn.o_proj", (hidden, queries), bias)
        if kind == "gpt_oss":
            yield "attn_sinks.weight", Expected("self_attn.sinks", (config["num_attention_heads"],))

    def _list_delta_net(self) -> _Listed:
        """In transformers, the value heads of one key head are neighbours. In the file, the key heads take turns."""
        config, hidden = self._config, self._hidden
        key_heads, heads, dim = (
            config[f"linear_{name}"] for name in ("num_key_heads", "num_value_heads", "value_head_dim")
        )
        start, values = 2 * key_heads * config["linear_key_head_dim"], heads * dim
        by_head = by_value = after_keys = inputs = None
        if heads != key_heads:
            by_head, by_value = (
                Reordering(key_heads, heads // key_heads),
                Reordering(key_heads, heads // key_heads, dim),
            )
            after_keys, inputs = by_value._replace(start=start), by_value._replace(is_of_inputs=True)
        taps = start + values, 1, config["linear_conv_kernel_dim"]
        for name, each in {
            "attn_qkv.weight": Expected("in_proj_qkv.weight", (start + values, hidden), after_keys),
            "attn_gate.weight": Expected("in_proj_z.weight", (values, hidden), by_value),
            "ssm_beta.weight": Expected("in_proj_b.weight", (heads, hidden), by_head),
            "ssm_alpha.weight": Expected("in_proj_a.weight", (heads, hidden), by_head),
            "ssm_conv1d.weight": Expected("conv1d.weight", taps, after_keys),
            "ssm_a": Expected("A_log", (heads,), by_head, is_negative_exp=True),
            "ssm_dt.bias": Expected("dt_bias", (heads,), by_head),
            "ssm_norm.weight": Expected("norm.weight", (dim,)),
            "ssm_out.weight": Expected("out_proj.weight", (hidden, values), inputs),
        }.items():
            yield name, each._replace(key=f"linear_attn.{each.key}")

    def _list_experts(self, count: int) -> _Listed:
        config, hidden, bias = self._config, self._hidden, self._kind == "gpt_oss"
        router, experts = _MOE_MODULES.get(self._kind, ("mlp.gate", "mlp.experts"))
        size = config.get("moe_intermediate_size") or config["intermediate_size"]
        routed = _linear("ffn_gate_inp", router, (count, hidden), bias)
        yield from ((name, each._replace(is_optional=False)) for name, each in routed)
        for name, each in self._list_mlp("_exps", f"{experts}.{EXPERT}", size, bias=bias):
            yield name, Expected(each.key, (count, *each.shape))
        if shared_size := config.get("shared_expert_intermediate_size"):
            yield from self._list_mlp("_shexp", "mlp.shared_expert", shared_size)
            yield from _linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, hidden))
        if self._kind == "gemma4_text":
            yield "ffn_gate_inp.scale", Expected("router.scale", (hidden,))
            yield "ffn_down_exps.scale", Expected("router.per_expert_scale", (count,))
            for place, number in (("pre", 2), ("post", 1), ("post", 2)):
                yield self._norm(f"{place}_ffw_norm_{number}", f"{place}_feedforward_layernorm_{number}")

    def _list_mlp(self, suffix: str, module: str, size: int, *, bias: bool = False) -> _Listed:
        for part in ("gate", "up", "down"):
            shape = (self._hidden, size) if part == "down" else (size, self._hidden)
            yield from _linear(f"ffn_{part}{suffix}", f"{module}.{part}_proj", shape, bias)

    def _norm(self, name: str, module: str, width: int | None = None) -> tuple[str, Expected]:
        offset = float(self._kind in _ADDS_ONE_TO_NORMS)
        return f"{name}.weight", Expected(f"{module}.weight", (width or self._hidden,), offset=offset)


def _linear(
    name: str, module: str, shape: tuple[int, int], bias: bool = False, reordering: Reordering | None = None
) -> _Listed:
    """As in llama.cpp, a bias may be missing."""
    yield f"{name}.weight", Expected(f"{module}.weight", shape, reordering)
    if bias:
        yield f"{name}.bias", Expected(f"{module}.bias", shape[:1], reordering, is_optional=True)
