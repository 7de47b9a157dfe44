"""The decoder's operations on the C kernels. Each one only records a call: recording.py runs them."""

from typing import Any

from torch import Tensor

from outrider.kernels.cpu.delta_net import record_delta_net
from outrider.kernels.cpu.kv_cache import NativeLayerCache
from outrider.kernels.cpu.lora import record_lora
from outrider.kernels.cpu.memory import padded
from outrider.kernels.cpu.moe import record_moe
from outrider.kernels.cpu.packing import PackedMatrix
from outrider.kernels.cpu.recording import Buffer, Recording
from outrider.models.config import Activation
from outrider.models.kv_cache import HiddenStateCache, StateLayerCache
from outrider.models.lora_stack import LoraStack
from outrider.models.ops import AttentionLayer, DeltaNetLayer, Kernels, MoeLayer

_STAGING_MULTIPLE = 256  # CHUNK_DEPTH in csrc/layout.h


def _apply(kernel: str, x: Buffer, output_width: int, **fields: Any) -> Buffer:
    return x.recording.record(kernel, x, x.recording.allocate(output_width, x.logit_rows_only), **fields)


def _describe(recording: Recording, matrix: PackedMatrix) -> dict[str, Any]:
    layout = recording.library.address(f"layout_{matrix.layout.name}")
    return {"weights": matrix.panels, "layout": layout, "depth": matrix.depth}


class NativeKernels(Kernels):
    def embed(self, batch: Recording, table: PackedMatrix) -> Buffer:
        output = batch.allocate(table.in_features)
        return batch.record("embed", output, output, **_describe(batch, table))

    def linear(self, x: Buffer, weight: PackedMatrix) -> Buffer:
        staging = x.recording.allocate(padded(weight.depth, _STAGING_MULTIPLE))
        fields = _describe(x.recording, weight) | {"bias": weight.bias, "input_order": weight.input_order}
        return _apply("linear", x, weight.out_features, staging=staging.tensor, **fields)

    def add_lora(
        self, batch: Recording, x: Buffer, output: Buffer, stack: LoraStack, *, logit_rows_only: bool
    ) -> Buffer:
        return record_lora(x, output, stack)

    def add(self, residual: Buffer, update: Buffer) -> Buffer:
        return _apply("add", residual, residual.width, other=update.tensor)

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return _apply("scale", x, x.width, scale=factor)

    def rms_norm(self, x: Buffer, weight: Tensor, epsilon: float) -> Buffer:
        return _apply("rms_norm", x, x.width, weights=weight, epsilon=epsilon)

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        return x.recording.record("soft_cap", x, x, cap=cap)

    def gated(self, gate_and_up: Buffer, activation: Activation) -> Buffer:
        return _apply("gated", gate_and_up, gate_and_up.width // 2, **activation._asdict())

    def moe(self, x: Buffer, router_logits: Buffer, layer: MoeLayer) -> Buffer:
        return record_moe(x, router_logits, layer)

    def sigmoid_gate(self, x: Buffer, gate: Buffer) -> Buffer:
        return _apply("sigmoid_gate", x, x.width, other=gate.tensor, other_width=gate.width)

    def columns(self, x: Buffer, start: int, width: int) -> Buffer:
        return _apply("columns", x, width, first_column=start)

    def concat(self, left: Buffer, right: Buffer) -> Buffer:
        return _apply("concat", left, left.width + right.width, other=right.tensor, other_width=right.width)

    def attention(self, batch: Recording, qkv: Buffer, layer: AttentionLayer, cache: NativeLayerCache) -> Buffer:
        spec, dim = layer.spec, layer.spec.head_dim

        def change_heads(kernel: str, num_heads: int, weights: Tensor, **fields: float) -> None:
            batch.record(kernel, qkv, qkv, num_heads=num_heads, head_dim=dim, weights=weights, **fields)

        if (norms := layer.head_norms) is not None:
            change_heads("norm_heads", len(norms) // dim, norms, epsilon=layer.norm_epsilon)
        if (table := layer.rope_table) is not None:
            change_heads("rope", spec.num_heads + spec.num_new_kv_heads, table, rotated_dim=table.shape[1])
        if layer.query_factors is not None:
            change_heads("scale_by_position", spec.num_heads, layer.query_factors)
        heads = {"num_heads": spec.num_heads, "num_kv_heads": spec.num_kv_heads, "head_dim": dim}
        options = {"window": spec.sliding_window or 0, "scale": spec.attention_scale, "cap": spec.attention_cap or 0}
        return _apply("attention", qkv, spec.num_heads * dim, bias=layer.sinks, **heads, **options, **cache._asdict())

    def delta_net(self, batch: Recording, inputs: Buffer, layer: DeltaNetLayer, cache: StateLayerCache) -> Buffer:
        return record_delta_net(batch, inputs, layer, cache)

    def select_logit_rows(self, batch: Recording, x: Buffer) -> Buffer:
        return batch.record("select_logit_rows", x, batch.allocate(x.width, logit_rows_only=True))

    def store_hidden(self, batch: Recording, x: Buffer, cache: HiddenStateCache) -> None:
        batch.record("store_hidden", x, x, values=cache.tensor)

    def load_hidden(self, batch: Recording, cache: HiddenStateCache) -> Buffer:
        output = batch.allocate(cache.tensor.shape[1])
        return batch.record("load_hidden", output, output, weights=cache.tensor)

    def gather_hidden(self, batch: Recording, cache: HiddenStateCache) -> Buffer:
        output = batch.allocate(cache.tensor.shape[1])
        return batch.record("gather_hidden", output, output, weights=cache.tensor)
