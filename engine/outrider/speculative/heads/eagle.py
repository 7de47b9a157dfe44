"""An EAGLE-3 head: one decoder layer, whose input is a token's embedding beside a hidden state.

For a committed token, that state is the target's hidden states at the token before, fused by one matrix. For a draft
token, it is the head's own output for the token's parent.
"""

from collections.abc import Sequence
from functools import cached_property, reduce

from outrider.core.batch import Array, ForwardBatch
from outrider.kernels.backend import CompiledForward
from outrider.models.blocks.basic import project
from outrider.models.blocks.layer import DecoderLayer
from outrider.models.kv_cache import HiddenStateCache, KVCache
from outrider.models.ops import Activations, BatchMetadata, Kernels
from outrider.models.weights import Loader, Packed
from outrider.speculative.heads.checkpoint import EMBEDDING_MODULE, HeadWeights
from outrider.speculative.heads.runner import HeadRunner, OutputLayer


class EagleNetwork:
    def __init__(self, weights: HeadWeights, load: Loader, target_embedding: Packed) -> None:
        head, config, width = weights.head, weights.config, weights.config.hidden_size
        self._epsilon = config.norm_epsilon
        self._norm_before_residual = head.norm_before_residual
        self._output = OutputLayer(head, load)
        self._fc = load.linear({"fc": width}, len(head.aux_layers) * head.target_width)
        has_own = weights.has_embedding
        self._embedding = load.embedding(EMBEDDING_MODULE, config.vocab_size, width) if has_own else target_embedding
        self._state_norm = load.norm("midlayer.hidden_norm", width)
        self._layer = DecoderLayer(config, head.layer, load, "midlayer", 2 * width)

    def fuse(
        self, ops: Kernels, aux_states: Sequence[HiddenStateCache], states: HiddenStateCache, batch: BatchMetadata
    ) -> Activations:
        """[tokens, layers * target width] -> [tokens, hidden_size], which it stores in `states`."""
        joined = reduce(ops.concat, (ops.gather_hidden(batch, layer) for layer in aux_states))
        fused = project(ops, joined, self._fc)
        ops.store_hidden(batch, fused, states)
        return fused

    def forward(self, ops: Kernels, cache: KVCache, states: HiddenStateCache, batch: BatchMetadata) -> Activations:
        """Returns [tokens that need logits, draft_vocab_size]. Each token's input state is replaced by its output."""
        layer, state = self._layer, ops.load_hidden(batch, states)
        normed = ops.rms_norm(state, self._state_norm, self._epsilon)
        token = layer.norm_input(ops, ops.embed(batch, self._embedding))
        attended = layer.attend(ops, batch, ops.concat(token, normed), cache.layers[0])
        hidden = layer.add_attended(ops, normed if self._norm_before_residual else state, attended)
        hidden = layer.add_mlp(ops, hidden)
        ops.store_hidden(batch, hidden, states)
        return self._output.forward(ops, ops.select_logit_rows(batch, hidden))


class EagleRunner(HeadRunner):
    def fuse(self, batch: ForwardBatch, target_slots: Array) -> None:
        """Sets the input states of committed tokens, before `submit`, from these slots of the target's cache."""
        self._fuse(batch._replace(tokens=target_slots, logit_rows=batch.logit_rows[:0]))

    def inherit_states(self, batch: ForwardBatch, parent_slots: Array) -> None:
        """Sets the input states of tree nodes, before `submit`."""
        self._states.copy_slots(parent_slots[:, None], batch.slot_mapping[:, None])

    @cached_property
    def _states(self) -> HiddenStateCache:
        """Allocated by the first load, and shared with every replacement as the KV cache is."""
        return self._cache.allocate_hidden_states(self._head.model.hidden_size)

    def _build(self, weights: HeadWeights, load: Loader) -> CompiledForward:
        network = EagleNetwork(weights, load, self._target_embedding)
        self._fuse = self._compile(network.fuse, self._aux_states, self._states)
        return self._compile(network.forward, self._cache, self._states)
