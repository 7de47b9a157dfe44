"""Divergences between the target and the draft, from the target's top logprobs alone.

Both distributions are reduced to the target's top tokens and one bucket for all the rest.
"""

import math

import torch
from torch import Tensor

from outrider.trace import Trace
from outrider_learning.config import Loss

_MIN_REST = 1e-4  # of the mass; float16 logprobs cannot tell less from none
_GREEDY_TEMPERATURE = 0.7
_LK_DECAY = 3.0


def teacher_temperature(trace: Trace) -> float:
    """A greedy request needs only the argmax, so the target's distribution is sharpened for it."""
    return 1.0 if trace.temperature else _GREEDY_TEMPERATURE


def target_buckets(top_logprobs: Tensor, temperature: Tensor) -> Tensor:
    """[positions, NUM_TOP] and [positions] -> logprobs at that temperature, as [positions, NUM_TOP + 1].

    The last bucket, for all other tokens, is scaled as if it were made of tokens as likely as the last one listed.
    """
    rest = (1 - top_logprobs.exp().sum(-1, keepdim=True)).clamp(min=_MIN_REST).log()
    last = top_logprobs[:, -1:].clamp(min=math.log(_MIN_REST / 100))
    scale = 1 / temperature[:, None]
    return torch.cat([top_logprobs * scale, rest + last * (scale - 1)], -1).log_softmax(-1)


def draft_buckets(logits: Tensor, top_ids: Tensor) -> Tensor:
    """[positions, vocab_size] and [positions, NUM_TOP] -> the draft's logprobs, as [positions, NUM_TOP + 1].

    A token beyond the draft's vocabulary gets almost no probability, and no gradient.
    """
    known = top_ids < logits.shape[1]
    top = logits.log_softmax(-1, dtype=torch.float32).gather(1, top_ids * known).masked_fill(~known, -30)
    rest = (1 - top.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()
    return torch.cat([top, rest], -1)


def divergence(loss: Loss, target: Tensor, draft: Tensor) -> Tensor:
    """Takes two [positions, buckets] of logprobs, and returns [positions]."""
    match loss:
        case "forward-kl":
            return _kl(target, draft)
        case "reverse-kl":
            return _kl(draft, target)
        case "jsd":
            mixture = torch.logaddexp(target, draft) - math.log(2)
            return (_kl(target, mixture) + _kl(draft, mixture)) / 2
        case "tv":
            return (target.exp() - draft.exp()).abs().sum(-1) / 2
        case "lk":
            # The acceptance rate's own gradient vanishes where the two hardly overlap, so KL leads there.
            # The last bucket is left out, since the two need not agree within it.
            acceptance = torch.minimum(target, draft)[:, :-1].exp().sum(-1)
            kl_share = torch.exp(-_LK_DECAY * acceptance.detach())
            return kl_share * _kl(target, draft) + (1 - kl_share) * (1 - acceptance)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)
