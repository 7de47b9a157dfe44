"""Finds out what a model's attention does by running a stand-in for it, and refuses what paged attention cannot do."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outrider.errors import StartupError, first_line
from outrider.models.config import LayerSpec, ModelConfig, MoeSpec
from outrider.models.fallback.attention_calls import SINKS, attend_plainly, describe_call
from outrider.models.fallback.modules import (
    MASKED,
    UNMASKED,
    UnsupportedFeatureError,
    measure_errors,
    quiet_transformers,
    run_model,
    use_attention,
)
from outrider.models.fallback.products import describe_experts, is_experts, is_linear
from outrider.models.fallback.stand_in import build_stand_in
from outrider.models.fallback.trace import ModelTrace
from outrider.models.rope import count_positions
from outrider.models.support import check_plain_attention, refuse_without_family

_NUM_TOKENS, _TOLERANCE = 10, 1e-3
_USUAL_POSITIONS = 2048  # for a config that states none


def trace_model(folder: Path, hf_config: Any) -> ModelTrace:
    try:
        layer_types = getattr(hf_config.get_text_config(), "layer_types", None)  # some classes compute them
        check_plain_attention(folder, hf_config.to_dict() | {"layer_types": layer_types})
        with torch.no_grad(), quiet_transformers():
            return _Tracer(hf_config).trace()
    except StartupError:
        raise
    except UnsupportedFeatureError as error:
        raise refuse_without_family(folder, hf_config.model_type, str(error)) from error
    except Exception as error:  # a model's code raises whatever a wrong config leads to
        cause = f"{type(error).__name__}: {first_line(error):.200}"
        raise StartupError(f"{folder} is a {hf_config.model_type} model that cannot run here ({cause})") from error


class _Tracer:
    def __init__(self, hf_config: Any) -> None:
        self._hf_config = hf_config
        self._model = build_stand_in(hf_config)
        self._names = {module: name for name, module in self._model.named_modules()}
        self._max_positions = _count_positions(hf_config.get_text_config())
        self._inputs: dict[str, torch.Size | None] = {}  # of the modules that have run, in that order
        self._mixtures: dict[str, MoeSpec] = {}  # by block
        self._calls: list[tuple[str, LayerSpec]] = []

    def trace(self) -> ModelTrace:
        model, names = self._model, self._names
        embedding, output_layer = model.get_input_embeddings(), model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or not is_linear(output_layer):
            raise UnsupportedFeatureError("an embedding or an output layer that is not one matrix")
        stored = model.state_dict().keys()
        buffers = {
            name: each.clone() for name, each in model.named_buffers(remove_duplicate=False) if name not in stored
        }
        vocab_size, width = output_layer.weight.shape
        tokens = (5 + 7 * torch.arange(min(_NUM_TOKENS, self._max_positions))) % min(vocab_size, len(embedding.weight))

        products: list[Tensor] = []
        with output_layer.register_forward_hook(lambda module, inputs, output: products.append(output.clone())):
            expected = run_model(model, None, tokens)
        self._record(tokens)
        blocks = frozenset(self._find_block(name) for name, _ in self._calls)
        streams = [self._inputs[block] for block in blocks]
        if embedding.weight.shape[1] != width or any(not shape or shape[-1] != width for shape in streams):
            raise UnsupportedFeatureError("an embedding of another width than its layers")
        if len(embedding.weight) != vocab_size or expected.shape != (len(tokens), vocab_size):
            raise UnsupportedFeatureError("different vocabularies for its input and its output")
        self._check_packing(tokens, expected)

        multiplier = round(float((expected * products[-1]).sum() / products[-1].square().sum()), 5)
        config = ModelConfig(
            vocab_size=vocab_size,
            hidden_size=width,
            max_positions=self._max_positions,
            norm_epsilon=1e-6,  # for new heads
            layers=tuple(self._add_mlp(name, spec) for name, spec in self._calls),
            ties_embeddings=output_layer.weight is embedding.weight,
            logits_multiplier=multiplier if torch.allclose(expected, multiplier * products[-1], rtol=1e-3) else 1.0,
            transformers_class=type(model).__name__,
            model_type=self._hf_config.model_type,
        )
        outside = [name for name in self._inputs if not any(f"{name}.".startswith(f"{block}.") for block in blocks)]
        norms = [name for name in outside if "Norm" in type(model.get_submodule(name)).__name__]
        return ModelTrace(
            hf_config=self._hf_config,
            config=config,
            embedding=names[embedding],
            output_layer=names[output_layer],
            final_norm=norms[-1] if norms else None,
            blocks=blocks,
            called=frozenset(self._inputs),
            buffers=buffers,
        )

    def _record(self, tokens: Tensor) -> None:
        def note_input(module: nn.Module, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
            if isinstance(module, nn.Conv1d):
                raise UnsupportedFeatureError("convolutional layers")
            if is_experts(module):
                chosen = arguments[1] if len(arguments) > 1 else options["top_k_index"]
                self._mixtures[self._find_block(self._names[module])] = describe_experts(module, chosen.shape[-1])
            first = arguments[0] if arguments else options.get("hidden_states")
            self._inputs[self._names[module]] = getattr(first, "shape", None)

        def note_call(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
            spec = describe_call(query, key, value, mask, options, self._max_positions)
            self._calls.append((self._names[module], spec))
            return value.new_ones(1, len(tokens), spec.num_heads, value.shape[3])

        use_attention(self._model, MASKED)
        hooks = [module.register_forward_pre_hook(note_input, with_kwargs=True) for module in self._names]
        run_model(self._model, note_call, tokens)
        for hook in hooks:
            hook.remove()
        if not self._calls:
            raise UnsupportedFeatureError("attention code of its own, such as ALiBi, outside transformers' interface")

    def _check_packing(self, tokens: Tensor, expected: Tensor) -> None:
        """Runs the tokens backwards, after a token of another sequence at the last position.

        The logits stay the same only if tokens meet nowhere but in attention, and positions come from `position_ids`.
        """
        positions = torch.tensor([self._max_positions - 1, *reversed(range(len(tokens)))])
        distances = positions[:, None] - positions
        distances[0, 1:] = distances[1:, 0] = -1
        specs = (spec for _, spec in self._calls)

        def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
            return attend_plainly(next(specs), query, key, value, options.get(SINKS), distances)

        use_attention(self._model, UNMASKED)
        actual = run_model(self._model, attend, torch.cat([tokens[:1], tokens.flip(0)]), positions)[1:].flip(0)
        if not measure_errors(actual, expected).max() < _TOLERANCE:
            raise UnsupportedFeatureError("layers that mix or number its tokens outside plain causal attention")

    def _find_block(self, module: str) -> str:
        """Returns the outermost item of a list that holds this module."""
        parts = module.split(".")
        depth = next((index + 1 for index, part in enumerate(parts) if part.isdigit()), len(parts))
        return ".".join(parts[:depth])

    def _add_mlp(self, attention: str, spec: LayerSpec) -> LayerSpec:
        """Its sizes serve only to estimate the cost of a pass and the memory of training."""
        block = self._find_block(attention)
        widths = [shape[-1] for name, shape in self._inputs.items() if shape and name.startswith(f"{block}.")]
        return replace(spec, intermediate_size=max(widths, default=0), moe=self._mixtures.pop(block, None))


def _count_positions(text_config: Any) -> int:
    """As `count_positions`, for a model that may have no RoPE, or one for each type of layer."""
    stated = getattr(text_config, "max_position_embeddings", None)
    if not isinstance(stated, int) or stated < 1:
        return _USUAL_POSITIONS
    parameters = getattr(text_config, "rope_parameters", None) or {}
    if "rope_type" in parameters:
        return min(count_positions(text_config), 1 << 31)
    ropes = [each for each in parameters.values() if isinstance(each, dict) and each.get("rope_type") == "longrope"]
    return min([stated, *(each.get("original_max_position_embeddings") or stated for each in ropes)])
