"""The one decoder of every family and back end. A ModelConfig says what each layer does."""

from collections.abc import Callable, Mapping
from functools import partial

from outrider.models.blocks.basic import Norm, project, scale
from outrider.models.blocks.layer import DecoderLayer
from outrider.models.blocks.layer_inputs import LayerInputs
from outrider.models.config import ModelConfig, SkippedLayers
from outrider.models.kv_cache import HiddenStateCache, KVCache
from outrider.models.ops import Activations, BatchMetadata, Kernels
from outrider.models.sharding import COLUMN_PARALLEL, WHOLE, Shard
from outrider.models.weights import Loader

EMBEDDING_MODULE, OUTPUT_MODULE = "model.embed_tokens", "lm_head"
EMBEDDING, OUTPUT_LAYER = f"{EMBEDDING_MODULE}.weight", f"{OUTPUT_MODULE}.weight"
NO_SKIPS = SkippedLayers()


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
        self.lm_head = load.output_layer(output_module, config.vocab_size, config.hidden_size, split=COLUMN_PARALLEL)
        self._final_norm = Norm(config, load, "model.norm")
        self._layer_inputs = LayerInputs(config, load) if config.layer_input_size else None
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
        hidden = scale(ops, hidden, config.embedding_multiplier)
        input_terms = self._layer_inputs.embed(ops, batch, hidden) if self._layer_inputs else []
        skipped = skips.attention - {spec.kv_source for spec in config.layers}  # later layers read what these store
        for index, (layer, spec) in enumerate(zip(self._layers, config.layers, strict=True)):
            if index in aux_states:
                ops.store_hidden(batch, hidden, aux_states[index])
            layer_input = self._layer_inputs.select(ops, input_terms, index) if self._layer_inputs else None
            if index not in skipped:
                own_cache = cache.layers[index if spec.kv_source is None else spec.kv_source]
                attended = layer.attend(ops, batch, layer.norm_input(ops, hidden), own_cache)
                if layer is self._layers[-1] and final_states is None:
                    # Every token's keys and values are now stored, so only the tokens that need logits go on.
                    hidden, attended = ops.select_logit_rows(batch, hidden), ops.select_logit_rows(batch, attended)
                    layer_input = None if layer_input is None else ops.select_logit_rows(batch, layer_input)
                hidden = layer.add_attended(ops, hidden, attended)
            if index not in skips.mlp:
                hidden = layer.add_mlp(ops, hidden)
            hidden = layer.finish(ops, hidden, layer_input)
        normed = self._final_norm(ops, hidden)
        if final_states is not None:
            ops.store_hidden(batch, normed, final_states)
            normed = ops.select_logit_rows(batch, normed)
        return ops.output_layer(partial(self._compute_logits, ops), normed)

    def _compute_logits(self, ops: Kernels, normed: Activations) -> Activations:
        logits = ops.all_gather(project(ops, normed, self.lm_head), self._config.vocab_size)
        logits = scale(ops, logits, self._config.logits_multiplier)
        return ops.soft_cap(logits, self._config.logits_cap) if self._config.logits_cap else logits
