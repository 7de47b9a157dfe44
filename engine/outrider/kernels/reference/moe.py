"""A mixture of experts in plain torch."""

import torch
from torch import Tensor

from outrider.models.ops import Kernels, MoeLayer


def mix_experts(ops: Kernels, x: Tensor, router_logits: Tensor, layer: MoeLayer) -> Tensor:
    router_logits = router_logits.float()
    chosen = router_logits.argsort(dim=1, descending=True, stable=True)[:, : layer.spec.top_k]
    if layer.spec.renormalizes:
        weights = router_logits.gather(1, chosen).softmax(1)
    else:
        weights = router_logits.softmax(1).gather(1, chosen)
    if layer.scales is not None:
        weights = weights * layer.scales[chosen]
    outputs = x.new_zeros(*chosen.shape, x.shape[1], dtype=torch.float32)
    for expert in set(chosen.flatten().tolist()):
        (gate_up, down), (tokens, ranks) = layer.experts[expert], torch.where(chosen == expert)
        outputs[tokens, ranks] = ops.linear(ops.gated(ops.linear(x[tokens], gate_up), layer.activation), down)
    return (outputs * weights[..., None]).sum(1)
