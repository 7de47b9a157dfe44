"""How near a draft's distributions are to the target's, after each true prefix of the target's replies."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from outrider_learning.training.evaluate import DraftLogits
from outrider_learning.training.losses import divergence, draft_buckets, target_buckets

TOP_COUNTS = (1, 2, 4)
NUM_CANDIDATES = 4
_MIN_LOGPROB = -30  # or a token outside a head's vocabulary would decide the KL alone


@dataclass(frozen=True)
class Agreement:
    """Means over positions. Distributions are cut to the target's top tokens and one bucket for the rest."""

    top: dict[int, float]  # how often the target's likeliest token is among the draft's likeliest so many
    kl: float  # of the draft from the target, in nats
    acceptance: float  # the acceptance rate of one sampled draft token
    candidates_bound: float  # the most that any exact rule could accept of NUM_CANDIDATES independent draft tokens


def measure_agreement(predictions: Iterable[DraftLogits], temperature: float) -> Agreement | None:
    columns = []
    for logits, trace in predictions:
        own, ids = torch.tensor(logits), torch.tensor(trace.top_ids).long()
        target = target_buckets(torch.tensor(trace.top_logprobs).float(), torch.full((len(ids),), temperature))
        draft = draft_buckets(own / temperature, ids).clamp(min=_MIN_LOGPROB)
        is_likeliest = own.topk(max(TOP_COUNTS)).indices == ids[:, :1]
        wanted, offered = target.exp(), draft.exp().clamp(max=1)
        measures = [
            *(is_likeliest[:, :count].any(1).float() for count in TOP_COUNTS),
            divergence("forward-kl", target, draft),
            torch.minimum(wanted, offered).sum(1),
            # A token is accepted no more often than it is among the draft tokens.
            torch.minimum(wanted, 1 - (1 - offered) ** NUM_CANDIDATES).sum(1),
        ]
        columns.append(torch.stack(measures).numpy())
    if not columns:
        return None
    *top, kl, acceptance, bound = np.hstack(columns).mean(1).tolist()
    return Agreement(dict(zip(TOP_COUNTS, top, strict=True)), kl, acceptance, bound)
