"""A Gated DeltaNet block, with its projections. `Kernels.delta_net` has the recurrence."""

import torch
from torch import Tensor

from outrider.models.blocks.basic import project
from outrider.models.config import SILU, DeltaNetSpec, ModelConfig
from outrider.models.kv_cache import StateLayerCache
from outrider.models.ops import Activations, BatchMetadata, DeltaNetLayer, Kernels
from outrider.models.sharding import COLUMN_PARALLEL, ROW_PARALLEL, Shard
from outrider.models.weights import Loader, Rows


class DeltaNet:
    def __init__(self, config: ModelConfig, spec: DeltaNetSpec, load: Loader, prefix: str, shard: Shard) -> None:
        module, width, heads = f"{prefix}.linear_attn", config.hidden_size, spec.num_value_heads
        key_size, value_size = spec.num_key_heads * spec.key_dim, heads * spec.value_dim
        sizes = key_size, key_size, value_size

        def share_taps(weight: Tensor) -> Tensor:
            """Each rank has a share of the queries, of the keys and of the values."""
            parts = torch.split(weight[:, 0], list(sizes))
            return torch.cat([part[shard.piece(len(part))[0]] for part in parts]).T.contiguous()

        inputs: dict[str | Rows, int] = {
            Rows(f"{module}.in_proj_qkv", spec.conv_width, index * key_size): size for index, size in enumerate(sizes)
        }
        inputs |= {f"{module}.in_proj_b": heads, f"{module}.in_proj_a": heads}
        self._inputs = load.linear(inputs, width, split=COLUMN_PARALLEL)
        self._gate = load.linear({f"{module}.in_proj_z": value_size}, width, split=COLUMN_PARALLEL)
        self._layer = DeltaNetLayer(
            shard.narrow_delta_net(spec),
            load.floats(f"{module}.conv1d.weight", spec.conv_width, 1, spec.num_taps, convert=share_taps),
            load.floats(f"{module}.A_log", heads, split=COLUMN_PARALLEL, convert=torch.exp),
            load.floats(f"{module}.dt_bias", heads, split=COLUMN_PARALLEL),
            load.floats(f"{module}.norm.weight", spec.value_dim),
            config.norm_epsilon,
        )
        self.output = load.linear({f"{module}.out_proj": width}, value_size, split=ROW_PARALLEL)

    def __call__(self, ops: Kernels, batch: BatchMetadata, normed: Activations, cache: StateLayerCache) -> Activations:
        """[tokens, hidden_size] -> [tokens, num_value_heads * value_dim], before the `output` projection."""
        read = ops.delta_net(batch, project(ops, normed, self._inputs), self._layer, cache)
        return ops.gated(ops.concat(project(ops, normed, self._gate), read), SILU)
