"""Loads a model's weights: reads this rank's part of each, chooses its format, and has the back end pack it."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from outrider.models.config import LayerSpec, MoeSpec, QueryScaling, RopeSpec
from outrider.models.linear_weight import LinearWeight
from outrider.models.quantizers import choose_rounding, is_roundable, quantize
from outrider.models.rope import query_factors, rope_table
from outrider.models.sharding import COLUMN_PARALLEL, ROW_PARALLEL
from outrider.models.weight_format import WeightFormat
from outrider.models.weights import Expert, Loader, Packed, Projections, Rows, WeightPacker, WeightSource


class WeightLoader(Loader):
    def __init__(
        self,
        source: WeightSource,
        packer: WeightPacker,
        num_positions: int,
        quantization: WeightFormat | None = None,
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        """Dense matrices are rounded to `quantization`, which the back end must have kernels for.

        `pause` is called now and then during long work, so that a load beside a running engine can give way to it.
        """
        self._source = source
        self._packer = packer
        self._num_positions = num_positions
        self._quantization = quantization
        self._pause = pause
        self._position_tables: dict[RopeSpec | QueryScaling, Packed] = {}
        self._embeddings: dict[str, Packed] = {}  # those that an output layer could use, by module

    def linear(
        self, out_features: Projections, in_features: int, *, bias: bool = False, split: int | None = None
    ) -> list[Packed]:
        runs: list[list[LinearWeight]] = []
        read_whole = lru_cache(1)(self._source.read_linear)  # neighbours are often parts of one matrix
        for part, width in out_features.items():
            rows = part if isinstance(part, Rows) else Rows(part, width)
            whole = read_whole(rows.module, rows.total, in_features, None)  # first, since it checks the config's sizes
            weight = whole.select_outputs(features := rows.select(width))
            biases = self._source.read(f"{rows.module}.bias", rows.total)[features] if bias else None
            weight = self._prepare(replace(weight, bias=biases), split, is_roundable(rows.module))
            if not (runs and runs[-1][0].can_stack(weight)):
                runs.append([])
            runs[-1].append(weight)
        return [self._packer.pack_linear(run) for run in runs]

    def embedding(self, module: str, vocab_size: int, width: int) -> Packed:
        weight = self._source.read_linear(module, vocab_size, width, ROW_PARALLEL)
        table = self._packer.pack_embedding(weight)
        is_rounded = self._quantization and not self._stays_quantized(weight)  # as an output layer
        if self._source.shard.size == 1 and not is_rounded:  # ranks split the two along different axes
            self._embeddings[module] = table
        return table

    def output_layer(self, module: str, vocab_size: int, width: int, *, split: int | None = None) -> list[Packed]:
        if module in self._embeddings and (tied := self._packer.tie_linear(self._embeddings[module])):
            return [tied]
        weight = self._source.read_linear(module, vocab_size, width, split)
        return [self._packer.pack_linear([self._choose_format(weight, is_output_layer=True)])]

    def experts(self, module: str, spec: MoeSpec, hidden_size: int) -> Packed:
        splits = COLUMN_PARALLEL, COLUMN_PARALLEL, ROW_PARALLEL
        stored = self._source.read_experts(module, spec, hidden_size)
        return self._packer.pack_experts((Expert(*map(self._prepare, each, splits)) for each in stored), spec)

    def floats(
        self, key: str, *shape: int, split: int | None = None, convert: Callable[[Tensor], Tensor] = torch.clone
    ) -> Packed:
        return self._packer.pack_floats(convert(self._source.read(key, *shape, split=split).float()))

    def scalar(self, key: str) -> float:
        return float(self._source.read(key, 1))

    def norm(self, module: str, width: int) -> Packed:
        return self._packer.pack_floats(self._read_norm(module, width))

    def head_norms(self, attention_module: str, layer: LayerSpec) -> Packed:
        layer = self._source.shard.narrow_layer(layer)
        norms = [self._read_norm(f"{attention_module}.q_norm", layer.head_dim).repeat(layer.num_heads)]
        if count := layer.num_new_kv_heads:
            norms.append(self._read_norm(f"{attention_module}.k_norm", layer.head_dim).repeat(count))
            norms.append(norms[0].new_ones(layer.value_norm * count * layer.head_dim))
        return self._packer.pack_floats(torch.cat(norms))

    def rope(self, rope: RopeSpec) -> Packed:
        if rope not in self._position_tables:
            self._position_tables[rope] = self._packer.pack_floats(rope_table(rope, self._num_positions))
        return self._position_tables[rope]

    def query_factors(self, scaling: QueryScaling) -> Packed:
        if scaling not in self._position_tables:
            self._position_tables[scaling] = self._packer.pack_floats(query_factors(scaling, self._num_positions))
        return self._position_tables[scaling]

    def _read_norm(self, module: str, width: int) -> Tensor:
        return self._source.read(f"{module}.weight", width).float() + self._source.config.norm_offset

    def _prepare(self, whole: LinearWeight, split: int | None, may_round: bool = True) -> LinearWeight:
        """This rank's part, with its bias, in the format that it will have."""
        shard = self._source.shard
        weight = self._choose_format(shard.narrow_weight(whole, split), may_round=may_round)
        return replace(weight, bias=None if whole.bias is None else shard.narrow_bias(whole.bias, split))

    def _stays_quantized(self, weight: LinearWeight) -> bool:
        return weight.format is not WeightFormat.DENSE and self._packer.supports(weight.format, weight.group_size)

    def _choose_format(
        self, weight: LinearWeight, *, is_output_layer: bool = False, may_round: bool = True
    ) -> LinearWeight:
        if self._stays_quantized(weight):
            return weight
        weight = weight.dequantize(self._packer.dtype)
        if self._quantization is None or not may_round:
            return weight
        rounding = choose_rounding(self._quantization, weight.in_features, is_output_layer=is_output_layer)
        return quantize(weight, rounding, self._pause)
