"""Builds a reply, whole or in chunks, from the engine's outputs."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any

from pydantic_core import to_json

from outrider.errors import RequestError
from outrider.outputs import Output, SpeculationReport, Usage, join_outputs
from outrider_services.gateway.openai.preparation import MAX_HELD_LOGPROBS, Prepared
from outrider_services.gateway.openai.schemas import StreamOptions
from outrider_services.gateway.targets.pool import Outputs


class Reply:
    def __init__(self, reply_id: str, model: str, prepared: Prepared, choices_per_prompt: int) -> None:
        self._header = {"id": reply_id, "created": int(time.time()), "model": model}
        self._writers = prepared.writers
        self._style = prepared.writers[0]
        self._choices_per_prompt = choices_per_prompt
        self._wants_logprobs = prepared.prompts[0].params.logprobs is not None
        self._usages = [Usage(len(prompt.token_ids)) for prompt in prepared.prompts]
        self._speculation = SpeculationReport()  # summed over the finished choices

    async def whole(self, outputs: Outputs) -> bytes:
        """As JSON."""
        parts: list[list[Output]] = [[] for _ in self._writers]
        num_logprobs = 0
        async for index, output in outputs:
            self._count(index, output)
            parts[index].append(output)
            if (num_logprobs := num_logprobs + sum(1 + len(each.top) for each in output.logprobs)) > MAX_HELD_LOGPROBS:
                raise RequestError(f"the reply holds more than {MAX_HELD_LOGPROBS} logprobs; stream it", "logprobs")
        if self._wants_logprobs:  # a long reply's take long enough to stall the other streams
            return await asyncio.to_thread(self._serialise, parts)
        return self._serialise(parts)

    async def chunks(self, outputs: Outputs, options: StreamOptions) -> AsyncIterator[dict[str, Any]]:
        header = self._header | {"object": self._style.chunk_object}
        async for index, output in outputs:
            self._count(index, output)
            if (delta := self._writers[index].delta(output)) is None:
                continue
            if output.prompt_logprobs:
                choice = await asyncio.to_thread(self._choice, index, output) | delta
            else:
                choice = self._choice(index, output) | delta
            chunk: dict[str, Any] = header | {"choices": [choice]}
            if options.continuous_usage_stats:
                chunk["usage"] = self._usage()
            elif options.include_usage:
                chunk["usage"] = None
            if output.finish_reason:
                chunk["speculation"] = asdict(self._speculation)
            yield chunk
        if options.include_usage:
            yield header | {"choices": []} | self._totals()

    def _serialise(self, parts: Sequence[Sequence[Output]]) -> bytes:
        """One choice at a time: its objects take far more memory than its JSON, and to_json holds the interpreter."""
        head = to_json(self._header | {"object": self._style.reply_object})
        pieces = [head.removesuffix(b"}"), b',"choices":[']
        for index, output in enumerate(map(join_outputs, parts)):
            pieces += [to_json(self._choice(index, output) | self._writers[index].whole(output)), b","]
        return b"".join([*pieces[:-1], b"],", to_json(self._totals()).removeprefix(b"{")])

    def _choice(self, index: int, output: Output) -> dict[str, Any]:
        logprobs = self._writers[index].logprobs(output) if self._wants_logprobs else None
        return {"index": index, "logprobs": logprobs}

    def _count(self, index: int, output: Output) -> None:
        self._usages[index].completion_tokens += len(output.token_ids)
        if output.usage:
            self._usages[index] = output.usage
        if report := output.speculation:
            self._speculation.steps += report.steps
            self._speculation.drafted += report.drafted
            self._speculation.accepted += report.accepted
            self._speculation.draft_version = report.draft_version

    def _totals(self) -> dict[str, Any]:
        return {"usage": self._usage(), "speculation": asdict(self._speculation)}

    def _usage(self) -> dict[str, Any]:
        prompts = self._usages[:: self._choices_per_prompt]  # each is billed once
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in self._usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(usage.accepted_prediction_tokens for usage in self._usages),
                "rejected_prediction_tokens": sum(usage.rejected_prediction_tokens for usage in self._usages),
            },
        }
