"""The end of a step: keeps the accepted tokens' keys and values, emits the tokens, and reports what happened."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.core.block_manager import BlockManager
from outrider.core.request import Request
from outrider.core.stats import EngineStats
from outrider.outputs import Output
from outrider.runner.base import ModelRunner
from outrider.speculative.speculator import SpeculationStep, Speculator
from outrider.speculative.verification import Verified, describe_failure
from outrider.speculative.versions.store import DraftStore


@dataclass(frozen=True)
class Committer:
    runner: ModelRunner
    blocks: BlockManager
    speculator: Speculator
    drafts: DraftStore
    stats: EngineStats

    def commit(self, verified: Sequence[Verified], step: SpeculationStep, draft_version: str | None) -> list[Output]:
        """Returns an output for each request that is past its prefill."""
        emitted = []
        for result in verified:
            request = result.scheduled.request
            request.reply.score_prompt(result.prompt_logits)
            if result.scheduled.emits:
                request.reply.report.draft_version = self.drafts.domain_version(request.domain) or draft_version
                self.speculator.show_logits(step, request.id, result.logits)
                emitted.append((request, self._emit(request, result)))
            else:
                self.blocks.commit(request.table, request.tokens, result.sequence.end_slot)
        outputs = [output for _, output in emitted]
        self.speculator.learn(step, [result.sequence for result in verified], outputs)
        for request, output in emitted:
            self._trace(request, output, step)
        return outputs

    def _emit(self, request: Request, result: Verified) -> Output:
        if result.failure:
            return request.reply.finish(result.failure, "error")
        try:
            self.runner.compact_kv(request.table.blocks, len(request.tokens), result.path)
            request.reply.report.drafted += len(result.tree)
            output = request.emit(result.tokens, result.path_logits)
            self.blocks.commit(request.table, request.tokens, len(request.tokens) - 1)
        except Exception as error:
            return request.reply.finish(describe_failure(request.id, error), "error")
        if output.token_ids:
            self.stats.add_step(result.tree, len(output.token_ids))
        return output

    def _trace(self, request: Request, output: Output, step: SpeculationStep) -> None:
        if (tracer := request.reply.tracer) and output.finish_reason != "error":
            tracer.end_step(self.speculator.main_hits(step, output))
            if output.finish_reason:
                temperature = 0.0 if request.params.is_greedy else float(request.params.temperature)
                features = self.drafts.read_features(request) if tracer.with_features else None
                version = request.reply.report.draft_version or ""
                output.trace = tracer.finish(request.tokens, temperature, version, request.domain, features)
