"""The MTP layer that Qwen3.5 ships: state' = norm(layer(fc [norm(embedding), norm(state)])).

For a committed token, the state is the target's normed output at the token before. For a draft token, it is the
layer's own result for the token's parent. The target's output layer turns a result into logits.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from outrider.core.block_manager import BLOCK_SIZE
from outrider.kernels.backend import CompiledForward
from outrider.models.blocks.basic import Norm, project
from outrider.models.blocks.layer import DecoderLayer
from outrider.models.config import ModelConfig, MoeSpec, RopeSpec
from outrider.models.decoder import EMBEDDING_MODULE, OUTPUT_MODULE
from outrider.models.kv_cache import HiddenStateCache, KVCache
from outrider.models.mtp_layout import LAYER, PREFIX
from outrider.models.ops import Activations, BatchMetadata, Kernels
from outrider.models.weight_loader import WeightLoader
from outrider.models.weights import Loader, Packed
from outrider.speculative.heads.checkpoint import HeadWeights
from outrider.speculative.heads.eagle import EagleRunner
from outrider.speculative.heads.mtp_weights import EXPERTS, MtpWeights


class MtpNetwork:
    def __init__(self, config: ModelConfig, load: Loader, embedding: Packed, output_layer: Sequence[Packed]) -> None:
        width = config.hidden_size
        self._embedding = embedding
        self._output_layer = output_layer
        self._token_norm = Norm(config, load, f"{PREFIX}pre_fc_norm_embedding")
        self._state_norm = Norm(config, load, f"{PREFIX}pre_fc_norm_hidden")
        self._fc = load.linear({f"{PREFIX}fc": width}, 2 * width)
        self._layer = DecoderLayer(config, config.layers[0], load, LAYER, width)
        self._final_norm = Norm(config, load, f"{PREFIX}norm")

    def forward(self, ops: Kernels, cache: KVCache, states: HiddenStateCache, batch: BatchMetadata) -> Activations:
        """Returns [tokens that need logits, vocab_size]. Each token's input state is replaced by its result."""
        layer, token = self._layer, self._token_norm(ops, ops.embed(batch, self._embedding))
        hidden = project(ops, ops.concat(token, self._state_norm(ops, ops.load_hidden(batch, states))), self._fc)
        attended = layer.attend(ops, batch, layer.norm_input(ops, hidden), cache.layers[0])
        normed = self._final_norm(ops, layer.add_mlp(ops, layer.add_attended(ops, hidden, attended)))
        ops.store_hidden(batch, normed, states)
        return ops.output_layer(
            partial(project, ops, matrices=self._output_layer), ops.select_logit_rows(batch, normed)
        )


def _copy_states(ops: Kernels, source: HiddenStateCache, states: HiddenStateCache, batch: BatchMetadata) -> Activations:
    copied = ops.gather_hidden(batch, source)
    ops.store_hidden(batch, copied, states)
    return copied


class _Frozen(NamedTuple):
    """What no version changes. It is loaded once, and a swap in place leaves it alone."""

    output_layer: Sequence[Packed]
    experts: Packed | None
    rope_table: Packed


class _VersionLoader(WeightLoader):
    frozen: _Frozen

    def experts(self, module: str, spec: MoeSpec, hidden_size: int) -> Packed:
        return self.frozen.experts

    def rope(self, rope: RopeSpec) -> Packed:
        return self.frozen.rope_table


class MtpRunner(EagleRunner):
    _frozen: _Frozen | None = None

    def _create_loader(self, weights: HeadWeights, pause: Callable[[], None]) -> Loader:
        assert isinstance(weights, MtpWeights)
        loader = _VersionLoader(weights, self._packer, 0, self._quantization, pause)
        loader.frozen = self._frozen = self._frozen or self._load_frozen(weights)
        return loader

    def _build(self, weights: HeadWeights, load: Loader) -> CompiledForward:
        assert self._frozen is not None
        network = MtpNetwork(weights.config, load, self._target_embedding, self._frozen.output_layer)
        self._fuse = self._compile(_copy_states, self._aux_states[0], self._states)
        return self._compile(network.forward, self._cache, self._states)

    def _load_frozen(self, weights: MtpWeights) -> _Frozen:
        config, layer, packer = weights.config, weights.head.layer, self._backend.create_packer()
        output_layer, is_tied = self._target_output_layer, weights.target.shares_embedding
        if output_layer is None and is_tied and (tied := packer.tie_linear(self._target_embedding)):
            output_layer = [tied]
        if output_layer is None:
            module = EMBEDDING_MODULE if is_tied else OUTPUT_MODULE
            whole = WeightLoader(weights.target, packer, 0)
            output_layer = whole.output_layer(module, config.vocab_size, config.hidden_size)
        assert layer.rope is not None
        num_positions = min(config.max_positions, self._num_blocks * BLOCK_SIZE)
        load = WeightLoader(weights, packer, num_positions, self._quantization)
        experts = load.experts(EXPERTS, layer.moe, config.hidden_size) if layer.moe else None
        return _Frozen(output_layer, experts, load.rope(layer.rope))
