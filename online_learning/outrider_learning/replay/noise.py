"""The sampling noise of a logged reply, for a replay.

A live draft shares the target's Gumbel noise, but the log has no seed. So the replay draws noise under which the target
would have sampled the logged token. A draft is then accepted as often as it would have been live.
"""

import numpy as np

from outrider.sampling.sampler import Logits, log_softmax
from outrider.trace import Trace


def draw_noise(trace: Trace, index: int, seed: int, vocab_size: int) -> Logits:
    """Returns [vocab_size] for the reply's token at `index`, on the scale of the logits."""
    random = np.random.default_rng([seed, index])
    noise: Logits = -np.log(random.standard_exponential(vocab_size, np.float32).clip(1e-12))
    ids, token = trace.top_ids[index], trace.tokens[trace.num_prompt_tokens + index]
    logprobs = log_softmax(trace.top_logprobs[index].astype(np.float32) / trace.temperature)
    # The highest score is independent of which token has it. Every other token's is truncated to lie below it.
    highest = random.gumbel()
    noise[ids] = -np.logaddexp(-highest, -(logprobs + noise[ids])) - logprobs
    noise[token] = highest - logprobs[ids == token].max(initial=logprobs.min())
    return noise * np.float32(trace.temperature)
