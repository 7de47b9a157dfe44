"""Random mixtures of experts in any formats, and what one computes, in float64."""

from dataclasses import replace

import torch

from outrider.models.config import Activation, MoeSpec
from outrider.models.linear_weight import LinearWeight
from outrider.models.ops import MoeLayer
from outrider.models.weight_format import WeightFormat
from outrider.models.weights import Expert
from tests.quantized import random_weight

ACTIVATION = Activation(1.702, limit=2.0, offset=1.0)
REORDERED = "reordered"  # as GPTQ's desc_act leaves a matrix, with an order of its own


def draw(*shape, seed=1):
    """The values are exact in bfloat16."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


class Mixture:
    def __init__(self, formats, width, size, **settings):
        """The matrices take the formats in turn: gate, up, down, then the next expert's gate."""
        self.spec = spec = MoeSpec(**{"num_experts": 5, "top_k": 3, "intermediate_size": size} | settings)
        shapes = [(size, width), (size, width), (width, size)] * spec.num_experts
        matrices = [_draw_matrix(formats[i % len(formats)], *shape, spec.bias, i) for i, shape in enumerate(shapes)]
        self.experts = [Expert(*matrices[start : start + 3]) for start in range(0, len(matrices), 3)]
        self.scales = draw(spec.num_experts).abs() + 0.5 if spec.bias else None

    def pack(self, packer):
        scales = None if self.scales is None else packer.pack_floats(self.scales)
        return MoeLayer(self.spec, ACTIVATION, packer.pack_experts(iter(self.experts), self.spec), scales)

    def compute(self, x, logits):
        """Every expert runs on every token, and those not chosen get a weight of 0."""
        x, logits, (slope, _, limit, offset) = x.double(), logits.double(), ACTIVATION
        ranks = logits.argsort(dim=1, descending=True, stable=True).argsort(1)
        weights = logits.softmax(1) * (ranks < self.spec.top_k)
        weights /= weights.sum(1, keepdim=True) if self.spec.renormalizes else 1
        weights *= 1 if self.scales is None else self.scales
        total = torch.zeros_like(x)
        for weight, expert in zip(weights.T, self.experts, strict=True):
            gate, up = _multiply(x, expert.gate).clamp(max=limit), _multiply(x, expert.up).clamp(-limit, limit)
            total += weight[:, None] * _multiply(gate * (slope * gate).sigmoid() * (up + offset), expert.down)
        return total

    def measure_error(self, output, x, logits):
        """Of the worst token."""
        expected = self.compute(x, logits)
        return ((output - expected).norm(dim=1) / expected.norm(dim=1)).max()


def _multiply(x, weight):
    return x @ weight.dequantize().data.double().T + (0 if weight.bias is None else weight.bias)


def _draw_matrix(kind, out_features, in_features, has_bias, seed):
    if kind is WeightFormat.DENSE:
        weight = LinearWeight.dense((draw(out_features, in_features, seed=seed) * in_features**-0.5).bfloat16())
    elif kind == REORDERED:
        weight = random_weight(WeightFormat.UINT4, out_features, in_features, 32, seed)
        order = torch.randperm(weight.data[0].numel(), generator=torch.Generator().manual_seed(seed))
        weight = replace(weight, input_order=torch.where(order < in_features, order, -1))
    else:
        weight = random_weight(kind, out_features, in_features, seed=seed)
    return replace(weight, bias=draw(out_features, seed=seed) / 4 if has_bias else None)
