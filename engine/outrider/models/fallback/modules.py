"""Builds a model from transformers' own classes, and runs it with another function in place of its attention."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AttentionInterface
from transformers.utils import logging as hf_logging

from outrider.errors import StartupError, first_line
from outrider.model_files.layout import CONFIG

# Names of attention implementations. transformers builds no mask for the first; masks.py does for the second.
UNMASKED, MASKED = "outrider", "outrider_masked"
# Takes the attention module, queries, keys and values as [1, heads, tokens, width], the mask, and the other arguments.
# Returns [1, tokens, heads, width].
Attend: TypeAlias = Callable[[nn.Module, Tensor, Tensor, Tensor, Any, Mapping[str, Any]], Tensor]
_attend: ContextVar[Attend | None] = ContextVar("attend")  # not every model hands its arguments down to its attention
_OLD_BUFFERS = re.compile(r"\.(masked_bias|inv_freq|position_ids)$")  # earlier releases of transformers saved these


class UnsupportedFeatureError(Exception):
    """Its text completes "a model with ..."."""


def find_model_class(hf_config: Any) -> Any:
    """A multimodal model is built whole, because only its own class knows the names of its tensors."""
    kind = type(hf_config)
    if "text_config" in kind.sub_configs and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedFeatureError("an architecture that is not a causal language model")
    return MODEL_FOR_CAUSAL_LM_MAPPING[kind]


def make_plain(hf_config: Any) -> Any:
    """Returns a copy without the settings that would fetch kernels from the hub, or change what a pass returns."""
    config = copy.deepcopy(hf_config)
    config._attn_implementation = config._experts_implementation = "eager"
    for each in (config, config.get_text_config()):
        vars(each).pop("fusion_config", None)
        each.return_dict = True
        for name in ("output_attentions", "output_hidden_states", "output_router_logits"):
            if getattr(each, name, False):
                setattr(each, name, False)
    return config


def load_modules(hf_config: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype, name: str) -> Any:
    """Returns the model, with eager attention. Tensors of this type that transformers need not join are not copied."""
    try:
        with quiet_transformers():
            model, report = find_model_class(hf_config).from_pretrained(
                None,
                config=make_plain(hf_config),
                state_dict=dict(tensors),
                dtype=dtype,
                attn_implementation="eager",
                experts_implementation="eager",
                use_kernels=False,
                ignore_mismatched_sizes=True,  # so that the report names them
                output_loading_info=True,
            )
    except RuntimeError as error:
        cause = "an expert's is missing or has another shape" if "conversion" in str(error) else first_line(error)
        raise StartupError(f"the tensors of {name} do not fit its {CONFIG}: {cause:.300}") from error
    if missing := report["missing_keys"]:
        raise StartupError(f"{name} has no tensor {min(missing)}")
    if mismatched := report["mismatched_keys"]:
        key, found, shape = min(mismatched)
        raise StartupError(f"{name}: {key} has shape {tuple(found)}, but {CONFIG} implies {tuple(shape)}")
    if unread := [key for key in report["unexpected_keys"] if not _OLD_BUFFERS.search(key)]:
        others = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
        raise StartupError(f"{name} has the tensor {min(unread):.200}{others}, which its {CONFIG} has no use for")
    return model


def use_attention(model: Any, implementation: str) -> None:
    """A model that has attention code of its own keeps it."""
    with quiet_transformers():
        model.set_attn_implementation(implementation)


def run_model(model: Any, attend: Attend | None, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
    """[tokens] -> [tokens, vocab_size]. Without positions, the model numbers the tokens by its own rule."""
    options = {} if positions is None else {"position_ids": positions[None]}
    previous = _attend.set(attend)
    try:
        logits: Tensor = model(input_ids=tokens[None], use_cache=False, **options).logits
    finally:
        _attend.reset(previous)
    return logits.flatten(0, -2)


def measure_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For each row of logits, the size of its error beside its own. A row's mean changes no probability."""
    actual, expected = (logits - logits.mean(1, keepdim=True) for logits in (actual.double(), expected.double()))
    return ((actual - expected).square().sum(1) / expected.square().sum(1).clamp(min=1e-30)).sqrt()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """What it would print, as bars and tables, is raised here as one line."""
    verbosity = hf_logging.get_verbosity()
    hf_logging.set_verbosity_error()
    hook = hf_logging.set_tqdm_hook(
        lambda create, arguments, options: create(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        hf_logging.set_tqdm_hook(hook)


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    attend = _attend.get()
    assert attend is not None
    return attend(module, query, key, value, attention_mask, options), None


AttentionInterface.register(UNMASKED, _dispatch)
AttentionInterface.register(MASKED, _dispatch)
