"""The optimiser's loop, for every kind of draft."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from outrider_learning.errors import LearningError

_MIN_WARM_UP_STEPS, _WARM_UP_SHARE = 3, 0.02


def train_loop(
    parameters: Sequence[Tensor],
    losses: Iterable[Tensor],
    num_steps: int,
    learning_rate: float,
    on_progress: Callable[[float], None],
) -> float:
    """`losses` must compute each as it is asked for. Returns the mean of the last quarter."""
    optimizer = torch.optim.AdamW(parameters, learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True)
    warm_up, values = max(_MIN_WARM_UP_STEPS, _WARM_UP_SHARE * num_steps), []
    for step, loss in enumerate(losses):
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / warm_up, 1 - step / num_steps)
        if not loss.isfinite():
            raise LearningError("the loss is not finite; lower --train-learning-rate")
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        values.append(loss.item())
        on_progress((step + 1) / num_steps)
    if not values:
        raise LearningError("none of the requests could be read")
    return float(np.mean(values[len(values) * 3 // 4 :]))
