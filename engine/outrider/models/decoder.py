"""The one decoder of every family and back end. A ModelConfig says what each layer does."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from outrider.models.config import LayerSpec, ModelConfig, SkippedLayers
from outrider.models.kv_cache import HiddenStateCache, KVCache, LayerCache
from outrider.models.ops import Activations, AttentionLayer, BatchMetadata, Kernels
from outrider.models.sharding import COLUMN_PARALLEL, ROW_PARALLEL, WHOLE, Shard
from outrider.models.weights import Loader, Packed

EMBEDDING_MODULE, OUTPUT_MODULE = "model.embed_tokens", "lm_head"
EMBEDDING, OUTPUT_LAYER = f"{EMBEDDING_MODULE}.weight", f"{OUTPUT_MODULE}.weight"
NO_SKIPS = SkippedLayers()


def project(ops: Kernels, x: Activations, matrices: Sequence[Packed]) -> Activations:
    """Applies what `Loader.linear` returned: one matrix, or several if its parts differ in format."""
    return reduce(ops.concat, [ops.linear(x, matrix) for matrix in matrices])


def _scale(ops: Kernels, x: Activations, factor: float) -> Activations:
    return x if factor == 1 else ops.scale(x, factor)


class DecoderLayer:
    def __init__(
        self, config: ModelConfig, spec: LayerSpec, load: Loader, prefix: str, input_size: int, shard: Shard = WHOLE
    ) -> None:
        """`input_size` is the width of attention's input: the hidden size, or twice that in an EAGLE head."""
        hidden_size, inner_size = config.hidden_size, spec.intermediate_size
        query_size, key_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qkv = {f"{attention}.q_proj": query_size, f"{attention}.k_proj": key_size, f"{attention}.v_proj": key_size}
        gate_up = {f"{mlp}.gate_proj": inner_size, f"{mlp}.up_proj": inner_size}

        self._epsilon = config.norm_epsilon
        self._residual_multiplier = spec.residual_multiplier
        self._input_norm = load.norm(f"{prefix}.input_layernorm", hidden_size)
        self._qkv = load.linear(qkv, input_size, bias=spec.qkv_bias, split=COLUMN_PARALLEL)
        self._attention = AttentionLayer(
            shard.narrow_layer(spec),
            load.rope(spec.rope) if spec.rope else None,
            load.qk_norm(f"{attention}.q_norm", f"{attention}.k_norm", spec) if spec.qk_norm else None,
            config.norm_epsilon,
        )
        self._output = load.linear(
            {f"{attention}.o_proj": hidden_size}, query_size, bias=spec.output_bias, split=ROW_PARALLEL
        )
        self._mlp_norm = load.norm(f"{prefix}.post_attention_layernorm", hidden_size)
        self._gate_up = load.linear(gate_up, hidden_size, bias=spec.mlp_bias, split=COLUMN_PARALLEL)
        self._down = load.linear({f"{mlp}.down_proj": hidden_size}, inner_size, bias=spec.mlp_bias, split=ROW_PARALLEL)

    def norm_input(self, ops: Kernels, hidden: Activations) -> Activations:
        return ops.rms_norm(hidden, self._input_norm, self._epsilon)

    def attend(self, ops: Kernels, batch: BatchMetadata, normed: Activations, cache: LayerCache) -> Activations:
        """[tokens, input_size] -> [tokens, num_heads * head_dim], before the output projection."""
        return ops.attention(batch, project(ops, normed, self._qkv), self._attention, cache)

    def add_attended(self, ops: Kernels, hidden: Activations, attended: Activations) -> Activations:
        return self._add_residual(ops, hidden, project(ops, attended, self._output))

    def add_mlp(self, ops: Kernels, hidden: Activations) -> Activations:
        inner = ops.gated_silu(project(ops, ops.rms_norm(hidden, self._mlp_norm, self._epsilon), self._gate_up))
        return self._add_residual(ops, hidden, project(ops, inner, self._down))

    def _add_residual(self, ops: Kernels, hidden: Activations, partial_sum: Activations) -> Activations:
        return ops.add(hidden, _scale(ops, ops.all_reduce(partial_sum), self._residual_multiplier))


class Decoder:
    """Holds weights and nothing else, so any number of forward passes and caches can share one."""

    def __init__(
        self,
        config: ModelConfig,
        load: Loader,
        *,
        shares_embedding: bool,
        shard: Shard = WHOLE,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self._config = config
        self._layers = []
        for index, spec in enumerate(config.layers):
            on_progress(index / config.num_layers)
            self._layers.append(DecoderLayer(config, spec, load, f"model.layers.{index}", config.hidden_size, shard))
        self.embedding = load.embedding(EMBEDDING_MODULE, config.vocab_size, config.hidden_size)
        output_module = EMBEDDING_MODULE if shares_embedding else OUTPUT_MODULE
        self._lm_head = load.output_layer(output_module, config.vocab_size, config.hidden_size, split=COLUMN_PARALLEL)
        self._final_norm = load.norm("model.norm", config.hidden_size)
        on_progress(1.0)

    def forward(
        self,
        ops: Kernels,
        cache: KVCache,
        aux_states: Mapping[int, HiddenStateCache],
        skips: SkippedLayers,
        batch: BatchMetadata,
    ) -> Activations:
        """Returns logits, as [tokens that need logits, vocab_size].

        `aux_states[i]` receives the input of layer i, for draft heads. At i = num_layers, that is the normed output.
        """
        config, final_states = self._config, aux_states.get(len(self._layers))
        hidden = ops.all_gather(ops.embed(batch, self.embedding), config.hidden_size)
        hidden = _scale(ops, hidden, config.embedding_multiplier)
        for index, layer in enumerate(self._layers):
            if index in aux_states:
                ops.store_hidden(batch, hidden, aux_states[index])
            if index not in skips.attention:
                attended = layer.attend(ops, batch, layer.norm_input(ops, hidden), cache.layers[index])
                if layer is self._layers[-1] and final_states is None:
                    # Every token's keys and values are now stored, so only the tokens that need logits go on.
                    hidden, attended = ops.select_logit_rows(batch, hidden), ops.select_logit_rows(batch, attended)
                hidden = layer.add_attended(ops, hidden, attended)
            if index not in skips.mlp:
                hidden = layer.add_mlp(ops, hidden)
        normed = ops.rms_norm(hidden, self._final_norm, config.norm_epsilon)
        if final_states is not None:
            ops.store_hidden(batch, normed, final_states)
            normed = ops.select_logit_rows(batch, normed)
        return ops.output_layer(partial(self._compute_logits, ops), normed)

    def _compute_logits(self, ops: Kernels, normed: Activations) -> Activations:
        logits = ops.all_gather(project(ops, normed, self._lm_head), self._config.vocab_size)
        return _scale(ops, logits, self._config.logits_multiplier)
