"""Phi-3 and Phi-4: fused projections, and RoPE on part of each head."""

from dataclasses import replace
from typing import Any

from outrider.models.config import LayerSpec
from outrider.models.families.base import Family


class Phi(Family):
    model_types = ("phi3",)
    config_fields = ("sliding_window", "original_max_position_embeddings", "partial_rotary_factor")
    old_rope_types = ("su",)

    def adapt_layer(self, layer: LayerSpec, hf_config: Any, index: int) -> LayerSpec:
        return replace(layer, is_fused=True, sliding_window=hf_config.sliding_window)
