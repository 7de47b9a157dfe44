"""One decoder layer: its blocks, their norms, and the residual stream."""

from outrider.models.blocks.attention import Attention
from outrider.models.blocks.basic import Norm, project, scale
from outrider.models.blocks.delta_net import DeltaNet
from outrider.models.blocks.layer_inputs import LayerInputBlock
from outrider.models.blocks.mlp import load_mlp_block
from outrider.models.config import LayerSpec, ModelConfig
from outrider.models.ops import Activations, Kernels
from outrider.models.sharding import WHOLE, Shard
from outrider.models.weights import Loader


class DecoderLayer:
    def __init__(
        self, config: ModelConfig, spec: LayerSpec, load: Loader, prefix: str, input_size: int, shard: Shard = WHOLE
    ) -> None:
        """`input_size` is the width of attention's input: the hidden size, or twice that in an EAGLE head."""
        self._residual_multiplier = spec.residual_multiplier
        self.norm_input = Norm(config, load, f"{prefix}.input_layernorm")
        self.attend = (
            DeltaNet(config, spec.delta_net, load, prefix, shard)
            if spec.delta_net
            else Attention(config, spec, load, prefix, input_size, shard)
        )
        # The norm of this name comes after attention's output if there is one there, and otherwise before the MLP.
        self._mlp_input_norm = Norm(config, load, f"{prefix}.post_attention_layernorm")
        self._attention_norm = self._mlp_norm = None
        if spec.has_output_norms:
            self._attention_norm = self._mlp_input_norm
            self._mlp_input_norm = Norm(config, load, f"{prefix}.pre_feedforward_layernorm")
            self._mlp_norm = Norm(config, load, f"{prefix}.post_feedforward_layernorm")
        self._mlp = load_mlp_block(config, spec, load, prefix)
        self._layer_input = LayerInputBlock(config, spec, load, prefix) if config.layer_input_size else None
        self._scalar = load.scalar(f"{prefix}.layer_scalar") if spec.has_layer_scalar else 1.0

    def add_attended(self, ops: Kernels, hidden: Activations, attended: Activations) -> Activations:
        return self._add(ops, hidden, ops.all_reduce(project(ops, attended, self.attend.output)), self._attention_norm)

    def add_mlp(self, ops: Kernels, hidden: Activations) -> Activations:
        return self._add(ops, hidden, self._mlp(ops, self._mlp_input_norm(ops, hidden), hidden), self._mlp_norm)

    def finish(self, ops: Kernels, hidden: Activations, layer_input: Activations | None) -> Activations:
        if self._layer_input:
            hidden = ops.add(hidden, self._layer_input(ops, hidden, layer_input))
        return scale(ops, hidden, self._scalar)

    def _add(self, ops: Kernels, hidden: Activations, update: Activations, norm: Norm | None) -> Activations:
        return ops.add(hidden, scale(ops, norm(ops, update) if norm else update, self._residual_multiplier))
