"""One request, from its admission to its last token."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from outrider.core.block_manager import BlockTable
from outrider.core.scope import name_scope
from outrider.core.tracer import Tracer
from outrider.names import SHARED
from outrider.outputs import FinishReason, Output, Resumption, SpeculationReport, TokenLogprob, Usage
from outrider.params import SamplingParams
from outrider.sampling.grammar.constraint import Constraint
from outrider.sampling.sampler import Row, Sampler, SamplingMetadata, read_logprob
from outrider.speculation import Speculation, Verifier
from outrider.text.detokenizer import TextStream
from outrider.text.tokenizer import Tokenizer
from outrider.trace import NUM_TOP
from outrider.tree import ROOT, TokenTree


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        prediction: Sequence[int],
        speculation: Speculation,
        tenant: str,
        max_tokens: int,
        end_tokens: frozenset[int],
        tokenizer: Tokenizer,
        constraint: Constraint | None = None,
        domain: str = SHARED,
    ) -> None:
        self.id = request_id
        self.params = params
        self.speculation = speculation
        self.domain = domain
        self.tokens = list(prompt)
        self.prediction = prediction
        self.max_tokens = max_tokens
        self.table = BlockTable(name_scope(tenant, params.cache_salt))
        seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64
        ends = frozenset(map(int, params.stop_token_ids)).union(() if params.ignore_eos else end_tokens)
        self.sampler = Sampler(params, seed, len(prompt), ends, constraint)
        self.draft_sampler = replace(self.sampler, constraint=constraint and constraint.for_guesses())
        self.usage = Usage(len(prompt))
        self.report = SpeculationReport()
        self.tracer: Tracer | None = None
        self._text = TextStream(tokenizer, prompt, params)
        self._prompt_logprobs: list[TokenLogprob] = []

    @property
    def num_uncomputed(self) -> int:
        """1 while decoding; more for a new prompt, or after a preemption."""
        return len(self.tokens) - self.table.num_computed

    @property
    def num_tokens_left(self) -> int:
        return self.max_tokens - self.usage.completion_tokens

    @property
    def first_unscored(self) -> int | None:
        """The first position whose logits are still needed for the prompt's logprobs, if those are."""
        is_scoring = self.params.prompt_logprobs is not None and not self.usage.completion_tokens
        return len(self._prompt_logprobs) if is_scoring else None

    def score_prompt(self, logits: Sequence[Row]) -> None:
        """Takes the rows from `first_unscored` on. Only their few logprobs are kept."""
        for row in logits:
            token = self.tokens[len(self._prompt_logprobs) + 1]
            self._prompt_logprobs.append(read_logprob(row, token, self.params.prompt_logprobs or 0))

    def sampling_metadata(self, tree: TokenTree) -> SamplingMetadata | None:
        """None where whole distributions are needed."""
        if (
            self.speculation.verifier is not Verifier.COUPLED
            or self.sampler.constraint
            or self.first_unscored is not None
        ):
            return None
        num_top = max(self.params.logprobs or 0, NUM_TOP if self.tracer else 0)
        return SamplingMetadata(self.sampler, self.tokens, tree, range(ROOT, len(tree)), num_top=num_top)

    def resume(self, earlier: Resumption) -> None:
        """Takes up a reply that another engine began. Its text so far has been sent, and is not repeated."""
        for token in earlier.token_ids:
            self._append(token)
        self.report.steps = earlier.steps
        self.report.drafted = self.report.accepted = len(earlier.token_ids) - earlier.steps

    def emit(self, tokens: Sequence[int], logits: Sequence[Row]) -> Output:
        """Takes one pass's tokens one at a time, as plain decoding would, and drops those after the reply's end."""
        output = Output(self.id, prompt_logprobs=self._prompt_logprobs)
        self._prompt_logprobs = []
        if not self.max_tokens:
            return self.finish(output, "length")
        for token, row in zip(tokens, logits, strict=True):
            output.text += self._append(token)
            output.token_ids.append(token)
            if self.params.logprobs is not None:
                output.logprobs.append(read_logprob(row, token, self.params.logprobs))
            if self.tracer:
                self.tracer.add_token(row)
            is_end = token in self.sampler.end_tokens
            if is_end or self._text.is_stopped or not self.num_tokens_left:
                self.finish(output, "stop" if is_end or self._text.is_stopped else "length")
                break
        self.report.steps += 1
        self.report.accepted += len(output.token_ids) - 1
        return output

    def finish(self, output: Output, reason: FinishReason) -> Output:
        output.text += self._text.finish()
        if reason == "length" and self._text.is_stopped:
            reason = "stop"
        if self.prediction:
            accepted = count_reproduced(self.prediction, self.tokens[self.usage.prompt_tokens :])
            self.usage.accepted_prediction_tokens = accepted
            self.usage.rejected_prediction_tokens = len(self.prediction) - accepted
        output.finish_reason, output.usage, output.speculation = reason, self.usage, self.report
        return output

    def _append(self, token: int) -> str:
        self.tokens.append(token)
        self.usage.completion_tokens += 1
        may_stop = self.usage.completion_tokens > self.params.min_tokens
        return self._text.push(token, may_stop=may_stop, is_end=token in self.sampler.end_tokens)


def count_reproduced(prediction: Sequence[int], reply: Sequence[int]) -> int:
    """Tokens of the prediction that lie in a run of three which the reply has too, whatever was speculated."""
    size = min(3, len(prediction))
    unused = Counter(tuple(reply[start : start + size]) for start in range(len(reply) - size + 1))
    reproduced: set[int] = set()
    for start in range(len(prediction) - size + 1):
        if unused[run := tuple(prediction[start : start + size])]:
            unused[run] -= 1
            reproduced.update(range(start, start + size))
    return min(len(reproduced), len(reply))
