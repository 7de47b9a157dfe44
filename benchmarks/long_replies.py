"""Prints each draft model's acceptance rate along the long replies of benchmarks/recordings.py.

python benchmarks/long_replies.py RECORDINGS DRAFT...
"""

import sys
from pathlib import Path

import torch
from recordings import LONG_TOKENS, load

from outrider.config import EngineConfig
from outrider.kernels.select import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.runner.loader import choose_quantization
from outrider_learning.storage.hidden_states import keep_reply
from outrider_learning.training.evaluate import DraftLogits, run_draft_model, score

SPAN = 500


def main(recordings: str, *drafts: str) -> None:
    traces, config = load(Path(recordings), "long", with_features=False), EngineConfig()
    backend = choose_backend(config, torch.bfloat16)
    quantization = choose_quantization(config, backend, is_draft=True)
    for draft in drafts:
        passes = run_draft_model(Checkpoint(draft), backend, quantization, traces)
        replies, rates = [(logits.copy(), trace) for logits, trace in passes], []  # the next pass reuses their memory
        for span in (slice(start, start + SPAN) for start in range(0, LONG_TOKENS, SPAN)):
            scores = score(
                (DraftLogits(logits[span], keep_reply(trace, span)) for logits, trace in replies), lambda: None
            )
            rates.append(f"{span.start + 1}-{span.stop}: {scores.accepted.sum() / sum(scores.lengths):.3f}")
        print(draft, *rates, sep="  ")


if __name__ == "__main__":
    main(*sys.argv[1:])
