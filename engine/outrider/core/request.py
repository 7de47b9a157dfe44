"""What the scheduler and the drafters know of a request: its tokens, its cache blocks and its samplers."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from outrider.core.block_manager import BlockTable
from outrider.core.reply import ReplyBuilder
from outrider.core.scope import name_scope
from outrider.names import SHARED
from outrider.outputs import Output, Resumption
from outrider.params import SamplingParams
from outrider.sampling.grammar.constraint import Constraint
from outrider.sampling.sampler import Row, Sampler, SamplingMetadata
from outrider.speculation_params import Speculation, Verifier
from outrider.trace import NUM_TOP
from outrider.tree import ROOT, TokenTree


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: Sequence[int],
        params: SamplingParams,
        reply: ReplyBuilder,
        *,
        speculation: Speculation,
        tenant: str,
        constraint: Constraint | None = None,
        domain: str = SHARED,
    ) -> None:
        self.id = request_id
        self.params = params
        self.speculation = speculation
        self.domain = domain
        self.tokens = list(prompt)  # the prompt, then the reply so far
        self.table = BlockTable(name_scope(tenant, params.cache_salt))
        self.reply = reply
        self.usage = reply.usage
        seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64
        self.sampler = Sampler(params, seed, len(prompt), reply.end_tokens, constraint)
        self.draft_sampler = replace(self.sampler, constraint=constraint and constraint.for_drafting())

    @property
    def num_uncomputed(self) -> int:
        """1 while decoding; more for a new prompt, or after a preemption."""
        return len(self.tokens) - self.table.num_computed

    @property
    def num_tokens_left(self) -> int:
        return self.reply.max_tokens - self.usage.completion_tokens

    def sampling_metadata(self, tree: TokenTree) -> SamplingMetadata | None:
        """Returns None where the host needs whole rows of logits: for rejection, a grammar or prompt logprobs."""
        if (
            self.speculation.verifier is not Verifier.COUPLED
            or self.sampler.constraint
            or self.reply.first_unscored is not None
        ):
            return None
        num_top = max(self.params.logprobs or 0, NUM_TOP if self.reply.tracer else 0)
        return SamplingMetadata(self.sampler, self.tokens, tree, range(ROOT, len(tree)), num_top=num_top)

    def resume(self, earlier: Resumption) -> None:
        self.reply.resume(earlier)
        self.tokens += earlier.token_ids

    def emit(self, tokens: Sequence[int], logits: Sequence[Row]) -> Output:
        """Appends as many of a step's tokens as the reply takes. `logits` has the row that each was drawn from."""
        output = self.reply.emit(tokens, logits)
        self.tokens += output.token_ids
        return output
