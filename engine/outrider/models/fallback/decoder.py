"""Stands in for `Decoder`. All of a batch's sequences go through transformers' model as one, with their positions.

The modules compute in float32. The embedding, the matrix products and attention are the back end's.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from outrider.models.blocks.basic import project
from outrider.models.config import ModelConfig, SkippedLayers
from outrider.models.fallback import products
from outrider.models.fallback.attention_calls import SINKS
from outrider.models.fallback.modules import UNMASKED, run_model, use_attention
from outrider.models.fallback.products import Matrix, Product
from outrider.models.fallback.trace import ModelTrace
from outrider.models.kv_cache import HiddenStateCache, KVCache
from outrider.models.ops import AttentionLayer, BatchMetadata, Kernels
from outrider.models.weights import Loader, Packed, WeightSource


class _Staged(WeightSource):
    """Holds the tensors that a loader is about to ask for."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self._tensors: dict[str, Tensor | None] = {}

    def stage(self, module: str, matrix: Matrix) -> tuple[int, int]:
        self._tensors = {f"{module}.weight": matrix.weight, f"{module}.bias": matrix.bias}
        return matrix.weight.shape[0], matrix.weight.shape[1]

    def read(self, key: str, *shape: int, split: int | None = None) -> Tensor:
        tensor = self._tensors[key]
        assert tensor is not None
        return tensor.detach().contiguous()


@dataclass
class _Pass:
    config: ModelConfig
    dtype: torch.dtype  # that the kernels take activations in
    ops: Kernels
    cache: KVCache
    aux_states: Mapping[int, HiddenStateCache]
    batch: BatchMetadata
    index: int = 0  # of the next attention layer
    block_input: Tensor | None = None

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
        spec, num_tokens = self.config.layers[self.index], query.shape[2]
        if self.index in self.aux_states and self.block_input is not None:
            streams = self.block_input.reshape(num_tokens, -1, self.config.hidden_size)  # a few models have several
            self.ops.store_hidden(self.batch, streams.mean(1), self.aux_states[self.index])
        parts = [each[0].transpose(0, 1) for each in (query, key, value)]
        qkv = torch.cat([pad(each, (0, spec.head_dim - each.shape[2])) for each in parts], 1).flatten(1)
        layer = AttentionLayer(spec, None, None, self.config.norm_epsilon, sinks=options.get(SINKS))
        attended: Tensor = self.ops.attention(self.batch, qkv.to(self.dtype), layer, self.cache.layers[self.index])
        self.index += 1
        return attended.reshape(1, num_tokens, spec.num_heads, -1)[..., : value.shape[3]].float().contiguous()


_current: ContextVar[_Pass] = ContextVar("current_pass")


class FallbackDecoder:
    def __init__(
        self,
        trace: ModelTrace,
        model: Any,
        create_loader: Callable[[WeightSource], Loader],
        place: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
        on_progress: Callable[[float], None],
    ) -> None:
        """It takes the weights out of `model`. `place` copies a small tensor to the device, floats as float32."""
        self._config, self._model, self._dtype = trace.config, model.requires_grad_(False), dtype
        self._staged = _Staged(trace.config)
        self._load = create_loader(self._staged)
        self._pack_token_matrices(trace)
        modules = [(name, module) for name, module in model.named_modules() if name in trace.called]
        for index, (name, module) in enumerate(modules):
            on_progress(index / len(modules))
            if name in trace.blocks:
                module.register_forward_pre_hook(_note_block_input, with_kwargs=True)
            elif products.is_linear(module) and name != trace.output_layer:
                products.replace_linear(module, self._pack(name, products.read_matrix(module)))
            elif products.is_experts(module):
                experts = (products.read_expert(module, expert) for expert in range(len(module.down_proj)))
                products.replace_experts(module, [[self._pack(name, each) for each in pair] for pair in experts])
        del self._load, self._staged
        _place_the_rest(model, trace, place)
        use_attention(model, UNMASKED)
        on_progress(1.0)

    def forward(
        self,
        ops: Kernels,
        cache: KVCache,
        aux_states: Mapping[int, HiddenStateCache],
        skips: SkippedLayers,
        batch: BatchMetadata,
    ) -> Tensor:
        """As `Decoder.forward`, on kernels that run at once. It skips no layer."""
        if not len(batch.tokens):
            return torch.empty(0, self._config.vocab_size)
        return self._run(_Pass(self._config, self._dtype, ops, cache, aux_states, batch), batch.positions)

    def forward_with_own_attention(self, ops: Kernels, cache: KVCache, batch: BatchMetadata) -> Tensor:
        """For one whole sequence, while no other thread uses the model."""
        use_attention(self._model, "eager")
        try:
            return self._run(_Pass(self._config, self._dtype, ops, cache, {}, batch), None)
        finally:
            use_attention(self._model, UNMASKED)

    def _run(self, current: _Pass, positions: Tensor | None) -> Tensor:
        previous = _current.set(current)
        try:
            return run_model(self._model, current.attend, current.batch.tokens, positions).to(self._dtype).contiguous()
        finally:
            _current.reset(previous)

    def _pack(self, name: str, matrix: Matrix) -> Product:
        out_features, in_features = self._staged.stage(name, matrix)
        return partial(_multiply, self._load.linear({name: out_features}, in_features, bias=matrix.bias is not None))

    def _pack_token_matrices(self, trace: ModelTrace) -> None:
        embedding, output = (self._model.get_submodule(name) for name in (trace.embedding, trace.output_layer))
        sizes = self._staged.stage(trace.embedding, Matrix(embedding.weight, None))
        self.embedding: Packed = self._load.embedding(trace.embedding, *sizes)
        name = trace.embedding if output.weight is embedding.weight else trace.output_layer
        self._staged.stage(name, Matrix(output.weight, None))
        self.lm_head = self._load.output_layer(name, *sizes)
        output.__class__, output.matrices = _OutputLayer, self.lm_head
        embedding.__class__, embedding.table = _with_packed_lookup(embedding.__class__), self.embedding
        for module in (embedding, output):
            products.release(module, "weight")


class _OutputLayer(nn.Linear):
    """Only the tokens that need logits go through it, and through whatever the model then does to logits."""

    matrices: list[Packed]

    def forward(self, x: Tensor) -> Tensor:
        current, normed = _current.get(), x.reshape(-1, x.shape[-1])
        if (final_states := current.aux_states.get(current.config.num_layers)) is not None:
            current.ops.store_hidden(current.batch, normed, final_states)
        logits = _multiply(self.matrices, normed[None, current.batch.logit_rows])
        return logits if self.bias is None else logits + self.bias


class _PackedLookup(nn.Embedding):
    table: Packed

    def forward(self, tokens: Tensor) -> Tensor:
        current = _current.get()
        rows: Tensor = current.ops.embed(current.batch, self.table)
        return rows.float().reshape(*tokens.shape, -1)


@cache
def _with_packed_lookup(own: type[nn.Embedding]) -> type[nn.Embedding]:
    """A subclass, such as one that scales, keeps its own `forward`, whose call of `super()` now reaches ours."""
    return _PackedLookup if own is nn.Embedding else type(own.__name__, (own, _PackedLookup), {})


def _multiply(matrices: list[Packed], x: Tensor) -> Tensor:
    current = _current.get()
    output: Tensor = project(current.ops, x.reshape(-1, x.shape[-1]).to(current.dtype).contiguous(), matrices)
    return output.float().reshape(*x.shape[:-1], output.shape[1])


def _note_block_input(module: nn.Module, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
    _current.get().block_input = arguments[0] if arguments else options["hidden_states"]


def _place_the_rest(model: Any, trace: ModelTrace, place: Callable[[Tensor], Tensor]) -> None:
    """Afterwards nothing refers to the checkpoint's files. A multimodal model's encoders are dropped."""
    used = {name.rsplit(".", depth)[0] for name in trace.called for depth in range(name.count(".") + 1)}
    for name, part in model.named_modules():
        if isinstance(part, PreTrainedModel) and name not in used:
            for module in part.modules():
                for key, _ in list(module.named_parameters(recurse=False)):
                    products.release(module, key)
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if products.is_released(tensor):
            tensor.data = place(tensor.new_tensor(torch.nan)).expand(tensor.shape)
        else:
            tensor.data = place(trace.buffers.get(name, tensor.data))
