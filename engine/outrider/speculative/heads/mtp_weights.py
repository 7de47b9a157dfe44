"""The weights of a target's own MTP layer: as its checkpoint ships them, or as a job has trained them.

A learned version has the checkpoint's names. It leaves out what is never trained: the embedding, the output layer and
any routed experts. Those always come from the target.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from outrider.errors import StartupError
from outrider.model_files.json_files import read_json
from outrider.model_files.layout import CONFIG, without_file_names
from outrider.models.checkpoint import Checkpoint
from outrider.models.config import ModelConfig, MoeSpec
from outrider.models.experts import name_expert_tensors
from outrider.models.linear_weight import LinearWeight
from outrider.models.mtp_layout import (
    LAYER,
    MTP_FORMAT_KEY,
    MTP_FORMAT_VERSION,
    PREFIX,
    check_mtp_format,
    has_mtp_design,
)
from outrider.models.quantized.matrices import find_needless_tensors
from outrider.models.tensor_files import TensorFiles
from outrider.models.weights import Expert
from outrider.speculative.heads.checkpoint import HeadWeights
from outrider.speculative.heads.config import HeadConfig

logger = logging.getLogger(__name__)

EXPERTS = f"{LAYER}.mlp.experts"
_DESCRIPTION = (
    "The MTP layer of a target model, trained further by Outrider. It is no model by itself: "
    "the embedding, the output layer and any routed experts are the target's."
)


@dataclass(frozen=True)
class MtpConfig(HeadConfig):
    shares_output_layer = True

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each weight that is trained."""
        layer, width = self.layer, self.model.hidden_size
        queries, keys = layer.num_heads * layer.head_dim, layer.num_kv_heads * layer.head_dim
        attention = {"q": (2 * queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
        mlp, inner = ("mlp.shared_expert", layer.moe.shared_size) if layer.moe else ("mlp", layer.intermediate_size)
        own: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
            **{f"self_attn.{name}_proj": shape for name, shape in attention.items()},
            **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (layer.head_dim,)),
            **dict.fromkeys((f"{mlp}.gate_proj", f"{mlp}.up_proj"), (inner, width)),
            f"{mlp}.down_proj": (width, inner),
        }
        if layer.moe:
            own |= {"mlp.gate": (layer.moe.num_experts, width), "mlp.shared_expert_gate": (1, width)}
        outer = {"fc": (width, 2 * width), "pre_fc_norm_embedding": (width,), "pre_fc_norm_hidden": (width,)}
        shapes = {f"{PREFIX}{name}.weight": shape for name, shape in (outer | {"norm": (width,)}).items()}
        shapes |= {f"{LAYER}.{name}.weight": shape for name, shape in own.items()}
        if layer.qkv_bias:
            shapes |= {f"{LAYER}.self_attn.{name}_proj.bias": shape[:1] for name, shape in attention.items()}
        return shapes


class MtpWeights(HeadWeights):
    is_random = False

    def __init__(self, target: Checkpoint, folder: Path | None = None) -> None:
        """`folder` holds a learned version."""
        super().__init__(_read_config(target.config, folder))
        self.target = target
        self._shipped = target.select_left_out(PREFIX)
        self._learned = TensorFiles(folder, require_finite=True) if folder else None
        self._check_names()
        moe, width = self.head.layer.moe, self.config.hidden_size
        one_expert = 3 * moe.intermediate_size * width if moe else 0
        self.num_frozen_parameters = one_expert * (moe.num_experts if moe else 0)
        self.num_active_parameters += one_expert * (moe.top_k if moe else 0) + self.config.vocab_size * width

    def read(self, key: str, *shape: int, split: int | None = None) -> torch.Tensor:
        return (self._learned or self._shipped).read(key, *shape)

    def read_linear(self, module: str, out_features: int, in_features: int, split: int | None) -> LinearWeight:
        if self._learned:
            return super().read_linear(module, out_features, in_features, None)
        return self._shipped.read_linear(module, out_features, in_features, None)

    def read_experts(self, module: str, spec: MoeSpec, hidden_size: int) -> Iterator[Expert]:
        return self._shipped.read_experts(module, spec, hidden_size)

    def _check_names(self) -> None:
        """A checkpoint would read a missing norm as 1, and the drafts would be poor with no sign of the cause."""
        shipped, trained, moe = self._shipped, self.head.shapes(), self.head.layer.moe
        needed = [*(() if self._learned else trained), *(name_expert_tensors(shipped, EXPERTS, moe) if moe else ())]
        if missing := next((key for key in needed if key not in shipped), None):
            raise StartupError(f"{shipped.name} has no tensor {missing} of its MTP layer; --draft none serves without")
        if self._learned:
            if unknown := set(self._learned) - trained.keys():
                raise StartupError(
                    f"{self._learned.name} holds {min(unknown):.200}, which this MTP layer does not have"
                )
            return
        unread = set(shipped) - set(needed)
        if unread := unread - find_needless_tensors(unread, shipped, shipped.matrices):
            logger.warning(
                "%s: the mtp drafter does not use %.200s (%d in all)", shipped.name, min(unread), len(unread)
            )


def _read_config(target: ModelConfig, folder: Path | None) -> MtpConfig:
    """The layer is built as the target's own attention layers are."""
    layer = next((layer for layer in target.layers if not layer.delta_net), None)
    if layer is None or not has_mtp_design(target.model_type):
        raise StartupError(f"{folder or 'the MTP layer'} needs a target of Qwen3.5's architecture, with full attention")
    sizes = {"target_hidden_size": target.hidden_size, "target_vocab_size": target.vocab_size}
    content: dict[str, Any] = {MTP_FORMAT_KEY: MTP_FORMAT_VERSION, "description": _DESCRIPTION}
    content |= {"target_model_type": target.model_type, **sizes}
    if folder:
        wanted, content = content, without_file_names(read_json(folder / CONFIG))
        check_mtp_format(folder, content)
        for key in ("target_model_type", *sizes):
            if content.get(key) != wanted[key]:
                name, own = key.removeprefix("target_"), content.get(key)
                raise StartupError(
                    f"{folder} was made for a target whose {name} is {own!s:.100}, and this one's is {wanted[key]}"
                )
    model = replace(target, layers=(layer,))
    return MtpConfig(model, (target.num_layers,), target.hidden_size, target.vocab_size, 0, False, content)
