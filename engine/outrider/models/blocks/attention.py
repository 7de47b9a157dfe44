"""Self-attention, with its projections."""

from outrider.models.blocks.basic import project
from outrider.models.config import LayerSpec, ModelConfig
from outrider.models.kv_cache import LayerCache
from outrider.models.ops import Activations, AttentionLayer, BatchMetadata, Kernels
from outrider.models.sharding import COLUMN_PARALLEL, ROW_PARALLEL, Shard
from outrider.models.weights import Loader, Rows


class Attention:
    def __init__(
        self, config: ModelConfig, spec: LayerSpec, load: Loader, prefix: str, input_size: int, shard: Shard
    ) -> None:
        module, query_size = f"{prefix}.self_attn", spec.num_heads * spec.head_dim
        self._qkv = load.linear(_find_qkv(spec, module, shard), input_size, bias=spec.qkv_bias, split=COLUMN_PARALLEL)
        self._gate = None
        if spec.has_output_gate:
            gate = Rows(f"{module}.q_proj", 2 * query_size, spec.head_dim, spec.head_dim, 2 * spec.head_dim)
            self._gate = load.linear({gate: query_size}, input_size, bias=spec.qkv_bias, split=COLUMN_PARALLEL)
        self._layer = AttentionLayer(
            shard.narrow_layer(spec),
            load.rope(spec.rope) if spec.rope else None,
            load.head_norms(module, spec) if spec.qk_norm else None,
            config.norm_epsilon,
            load.query_factors(spec.query_scaling) if spec.query_scaling else None,
            load.floats(f"{module}.sinks", spec.num_heads, split=COLUMN_PARALLEL) if spec.has_sinks else None,
        )
        self.output = load.linear(
            {f"{module}.o_proj": config.hidden_size}, query_size, bias=spec.output_bias, split=ROW_PARALLEL
        )

    def __call__(self, ops: Kernels, batch: BatchMetadata, normed: Activations, cache: LayerCache) -> Activations:
        """[tokens, input_size] -> [tokens, num_heads * head_dim], before the `output` projection."""
        attended = ops.attention(batch, project(ops, normed, self._qkv), self._layer, cache)
        return attended if self._gate is None else ops.sigmoid_gate(attended, project(ops, normed, self._gate))


def _find_qkv(spec: LayerSpec, module: str, shard: Shard) -> dict[str | Rows, int]:
    """Says where the checkpoint has the queries, keys and values, and how many features of each all ranks take."""
    dim, copies = spec.head_dim, shard.count_kv_copies(spec)
    query_size, key_size = spec.num_heads * dim, spec.num_kv_heads * dim

    def find(name: str, size: int, fused_start: int, repeats: int) -> Rows:
        if spec.is_fused:
            return Rows(f"{module}.qkv_proj", query_size + 2 * key_size, fused_start, dim, dim, repeats)
        return Rows(f"{module}.{name}", size, 0, dim, dim, repeats)

    queries = find("q_proj", query_size, 0, 1)
    if spec.has_output_gate:
        queries = Rows(queries.module, 2 * query_size, 0, dim, 2 * dim)
    if spec.kv_source is not None:
        return {queries: query_size}
    keys = find("k_proj", key_size, query_size, copies)
    values = find("k_proj" if spec.values_from_keys else "v_proj", key_size, query_size + key_size, copies)
    return {queries: query_size, keys: copies * key_size, values: copies * key_size}
