"""A layer's second block: a dense MLP, a mixture of experts, or both."""

from dataclasses import replace

from outrider.models.blocks.basic import Norm, project
from outrider.models.config import LayerSpec, ModelConfig, MoeSpec
from outrider.models.ops import Activations, Kernels, MoeLayer
from outrider.models.sharding import COLUMN_PARALLEL, ROW_PARALLEL
from outrider.models.weights import Loader, Packed, Rows


class Mlp:
    def __init__(self, config: ModelConfig, spec: LayerSpec, load: Loader, module: str) -> None:
        width, size = config.hidden_size, spec.intermediate_size
        parts: list[str | Rows] = [f"{module}.gate_proj", f"{module}.up_proj"]
        if spec.is_fused:
            parts = [Rows(f"{module}.gate_up_proj", 2 * size, start) for start in (0, size)]
        self._activation = spec.activation
        self._gate_up = load.linear(dict.fromkeys(parts, size), width, bias=spec.mlp_bias, split=COLUMN_PARALLEL)
        self._down = load.linear({f"{module}.down_proj": width}, size, bias=spec.mlp_bias, split=ROW_PARALLEL)

    def __call__(self, ops: Kernels, normed: Activations) -> Activations:
        """Returns this rank's term of the sum."""
        return project(ops, ops.gated(project(ops, normed, self._gate_up), self._activation), self._down)


class Experts:
    def __init__(
        self, config: ModelConfig, spec: LayerSpec, moe: MoeSpec, load: Loader, prefix: str, scales: Packed = None
    ) -> None:
        self._router = load.linear(
            {f"{prefix}.{moe.router_module}": moe.num_experts}, config.hidden_size, bias=moe.bias
        )
        experts = load.experts(f"{prefix}.{moe.experts_module}", moe, config.hidden_size)
        self._layer = MoeLayer(moe, spec.activation, experts, scales)

    def __call__(self, ops: Kernels, normed: Activations, routed_by: Activations) -> Activations:
        """Returns this rank's term of the sum."""
        return ops.moe(normed, project(ops, routed_by, self._router), self._layer)


class DenseBlock:
    def __init__(self, config: ModelConfig, spec: LayerSpec, load: Loader, prefix: str) -> None:
        self._mlp = Mlp(config, spec, load, f"{prefix}.mlp")

    def __call__(self, ops: Kernels, normed: Activations, hidden: Activations) -> Activations:
        return ops.all_reduce(self._mlp(ops, normed))


class MoeBlock:
    def __init__(self, config: ModelConfig, spec: LayerSpec, moe: MoeSpec, load: Loader, prefix: str) -> None:
        self._experts = Experts(config, spec, moe, load, prefix)
        self._shared = None
        if moe.shared_size:
            module = f"{prefix}.mlp.shared_expert"
            self._shared = Mlp(config, replace(spec, intermediate_size=moe.shared_size), load, module)
            self._shared_gate = load.linear({f"{module}_gate": 1}, config.hidden_size)

    def __call__(self, ops: Kernels, normed: Activations, hidden: Activations) -> Activations:
        total = self._experts(ops, normed, normed)
        if self._shared:
            shared = ops.sigmoid_gate(self._shared(ops, normed), project(ops, normed, self._shared_gate))
            total = ops.add_branches(total, shared)
        return ops.all_reduce(total)


class MoeBesideMlpBlock:
    """Gemma 4's. The router and the experts each norm the residual stream for themselves."""

    def __init__(self, config: ModelConfig, spec: LayerSpec, moe: MoeSpec, load: Loader, prefix: str) -> None:
        width, scales = config.hidden_size, load.floats(f"{prefix}.router.per_expert_scale", moe.num_experts)
        self._epsilon = config.norm_epsilon
        self._dense = DenseBlock(config, spec, load, prefix)
        self._experts = Experts(config, spec, moe, load, prefix, scales)
        self._router_norm = load.floats(f"{prefix}.router.scale", width, convert=lambda weight: weight * width**-0.5)
        self._experts_input_norm = Norm(config, load, f"{prefix}.pre_feedforward_layernorm_2")
        self._dense_norm = Norm(config, load, f"{prefix}.post_feedforward_layernorm_1")
        self._experts_norm = Norm(config, load, f"{prefix}.post_feedforward_layernorm_2")

    def __call__(self, ops: Kernels, normed: Activations, hidden: Activations) -> Activations:
        routed_by = ops.rms_norm(hidden, self._router_norm, self._epsilon)
        mixed = ops.all_reduce(self._experts(ops, self._experts_input_norm(ops, hidden), routed_by))
        return ops.add_branches(self._dense_norm(ops, self._dense(ops, normed, hidden)), self._experts_norm(ops, mixed))


def load_mlp_block(
    config: ModelConfig, spec: LayerSpec, load: Loader, prefix: str
) -> DenseBlock | MoeBlock | MoeBesideMlpBlock:
    """A block takes the residual stream after and before its norm, and returns the sum of all ranks."""
    if spec.moe is None:
        return DenseBlock(config, spec, load, prefix)
    return (MoeBesideMlpBlock if spec.moe.is_beside_mlp else MoeBlock)(config, spec, spec.moe, load, prefix)
