"""How much memory training a draft takes."""

from outrider.models.config import LayerSpec, ModelConfig
from outrider.runner.memory import GIB
from outrider_learning.errors import LearningError
from outrider_learning.training.packed_attention import can_pack

MAX_REQUEST_TOKENS = 1024  # which bounds the activations' memory
_RUNTIME_BYTES = GIB  # for torch and transformers, or for a GPU's context
_BYTES_PER_PARAMETER = 16  # in fp32: the weight, its gradient and Adam's two moments
_BF16_COPY = 2  # of each weight, which the backward pass needs as well
_LOGIT_COPIES = 4  # the logits, the logprobs, and the gradient of each


def count_training_bytes(config: ModelConfig, num_parameters: int, num_tokens: int, *, checkpoints: bool) -> int:
    """For batches with up to `num_tokens` reply tokens.

    With activation checkpointing, only each layer's input is kept, and the backward pass computes the rest again.
    """
    by_layer = [_count_activations(config, layer) for layer in config.layers]
    kept = max(by_layer) + config.num_layers * config.hidden_size if checkpoints else sum(by_layer)
    per_parameter = _BYTES_PER_PARAMETER + (0 if checkpoints else _BF16_COPY)
    num_kept_tokens = num_tokens if can_pack(config) else num_tokens + MAX_REQUEST_TOKENS  # with the prompts
    activations = num_kept_tokens * kept + num_tokens * _LOGIT_COPIES * config.vocab_size
    return _RUNTIME_BYTES + per_parameter * num_parameters + 4 * activations


def _count_activations(config: ModelConfig, layer: LayerSpec) -> int:
    """Of one token. A model that cannot be packed also keeps each head's scores, before and after the softmax."""
    inner = layer.intermediate_size
    if moe := layer.moe:
        inner = inner * moe.is_beside_mlp + moe.shared_size + moe.top_k * (moe.intermediate_size + config.hidden_size)
    scores = 0 if can_pack(config) else 2 * layer.num_heads * MAX_REQUEST_TOKENS
    return 10 * config.hidden_size + 4 * inner + scores


def needs_checkpointing(config: ModelConfig, num_parameters: int, num_tokens: int, limit: int, free: int) -> bool:
    """Raises LearningError if it does not fit even so. `free` is what is left beside this process as it is now."""
    plain, least = (
        count_training_bytes(config, num_parameters, num_tokens, checkpoints=each) for each in (False, True)
    )
    if least - _RUNTIME_BYTES > free:
        raise LearningError(f"too little memory: training takes {least / GIB:.1f} GiB, and {free / GIB:.1f} is free")
    return plain > min(limit, free + _RUNTIME_BYTES)
