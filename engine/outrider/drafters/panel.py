"""The loaded drafters, as one: which of them serve a request, and what happens when one fails."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from outrider.drafters.base import Drafter, DraftJob
from outrider.errors import RequestError
from outrider.request import Request
from outrider.speculation import Speculation, Verifier
from outrider.tree import TokenTree

logger = logging.getLogger(__name__)

_DEFAULT_SHAPE = (1, 1, 1, 1)


class DrafterPanel:
    def __init__(self, drafters: dict[str, Drafter]) -> None:
        self.drafters = drafters

    def resolve(self, wanted: Speculation) -> Speculation:
        """Fills in what a request left open, or refuses what cannot be done."""
        if wanted.shape == () or (wanted == Speculation() and not self.drafters):
            return Speculation(shape=())
        name = wanted.drafter or "model"
        if name not in self.drafters:
            loaded = ", ".join(self.drafters) or "none"
            raise RequestError(f"speculation needs the drafter {name!r}; loaded drafters: {loaded}", "speculation")
        return replace(wanted, drafter=name, shape=wanted.shape or _DEFAULT_SHAPE)

    def draft(self, requests: Sequence[Request], first_token_pending: bool) -> dict[str, TokenTree]:
        trees: dict[str, TokenTree] = {}
        for name, drafter in self.drafters.items():
            jobs = [job for request in requests if request.speculation.drafter == name and (job := _job(request)).shape]
            try:
                drafter.submit(jobs, first_token_pending)
                trees |= drafter.collect()
            except Exception:
                logger.exception("the %s drafter failed; this step goes on without it", name)
                for job in jobs:
                    drafter.release(job.request_id)
        return trees

    def release(self, request: Request) -> None:
        for drafter in self.drafters.values():
            drafter.release(request.id)


def _job(request: Request) -> DraftJob:
    # A pass emits one token beyond the guesses that it accepts.
    shape = (request.speculation.shape or ())[: request.num_tokens_left - 1]
    verifier: Verifier = request.speculation.verifier
    return DraftJob(request.id, request.tokens, request.table.scope, request.sampler, verifier, shape)
