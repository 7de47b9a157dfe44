"""Loads the target with one draft, and runs the prompts with and without it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from outrider import Engine, RequestError, SamplingParams, StartupError
from outrider.builder import build_engine_parts
from outrider.config import EngineConfig
from outrider.kernels.select import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.outputs import Output, join_outputs
from outrider.runner.footprint import count_weight_bytes
from outrider.runner.loader import choose_quantization
from outrider.runner.memory import GIB
from outrider.speculative.heads.checkpoint import HeadWeights
from outrider.speculative.heads.loading import open_head
from outrider.speculative.profiler import CoreWait
from outrider.speculative.registry import DRAFTERS, find_drafts
from outrider.trace import Trace
from outrider_learning.log.record import shorten
from outrider_learning.storage.hidden_states import cut_to_features
from outrider_learning.training.evaluate import DraftLogits, run_draft_head, run_draft_model
from outrider_services.gateway.generation.preparation import RequestPreparer
from outrider_services.gateway.openai.messages import Message
from outrider_services.gateway.openai.schemas import ConversationBody
from outrider_services.tools.bench.workload import Row
from outrider_services.tools.doctor.agreement import Agreement, measure_agreement
from outrider_services.tools.doctor.forecast import LONGEST_CHAIN, Forecaster, SpeedUpForecast
from outrider_services.tools.doctor.verdict import Verdict, judge
from outrider_services.tools.errors import CommandError

_LOOKUP = "lookup"  # it is always loaded


@dataclass
class Findings:
    draft: str
    verdict: Verdict | None = None
    problem: str | None = None  # why it cannot serve this target
    context: str | None = None
    memory: str | None = None
    agreement: Agreement | None = None  # only for a drafter with weights of its own
    forecast: SpeedUpForecast | None = None
    changed_lines: list[int] = field(default_factory=list)  # of the prompts whose reply it changed
    is_bit_exact: bool = False  # whether these kernels guarantee that there are none


class Examiner:
    def __init__(
        self, target: str, rows: Sequence[Row], max_tokens: int, temperature: float, config: EngineConfig
    ) -> None:
        """Raises StartupError if the target is at fault."""
        self._target = Checkpoint(target)
        self._rows = rows
        self._max_tokens = max_tokens
        self._temperature = temperature
        self._config = config
        self._backend = choose_backend(config, self._target.dtype, model_type=self._target.config.model_type)

    def examine(self, draft: str, on_prompt: Callable[[], None]) -> Findings:
        try:
            return self._examine(draft, on_prompt)
        except StartupError as error:
            return Findings(draft, Verdict("do not use it", str(error)), str(error))

    def _examine(self, draft: str, on_prompt: Callable[[], None]) -> Findings:
        [(drafter, folder)] = [(_LOOKUP, None)] if draft == _LOOKUP else find_drafts([draft]).items()
        weights = self._open_weights(drafter, folder)
        if isinstance(weights, HeadWeights) and weights.is_random:
            raise StartupError(
                "it has no weights until a server trains it; give a folder from `outrider drafts export`"
            )
        free_before = self._backend.free_memory()
        drafts = [] if draft == _LOOKUP else [folder or draft]
        engine = Engine.from_parts(build_engine_parts(self._target.folder, drafts, self._config))
        is_bit_exact = self._backend.is_batch_invariant and not self._target.config.transformers_class
        findings = Findings(draft, is_bit_exact=is_bit_exact)
        findings.context = _describe_context(engine.info.max_model_len, weights)
        findings.memory = self._describe_memory(engine, weights, free_before)
        traces = self._run_prompts(engine, drafter, findings, on_prompt)
        del engine
        if weights:
            findings.agreement = measure_agreement(self._run_draft(weights, traces), self._temperature or 1.0)
        return findings

    def _run_prompts(
        self, engine: Engine, drafter: str, findings: Findings, on_prompt: Callable[[], None]
    ) -> list[Trace]:
        preparer, traces, plain_steps = RequestPreparer(engine.tokenizer), [], 0
        prompts = [_encode(engine, preparer, row) for row in self._rows]
        wait = CoreWait()
        for index, (row, prompt) in enumerate(zip(self._rows, prompts, strict=True)):
            drafted = self._reply(engine, index, prompt, {"drafter": drafter, "length": LONGEST_CHAIN})
            plain = self._reply(engine, index, prompt, "off")
            assert drafted.trace is not None
            traces.append(drafted.trace)
            plain_steps += len(plain.token_ids)
            if drafted.token_ids != plain.token_ids:
                findings.changed_lines.append(row.line)
            on_prompt()
        stats = engine.stats()
        context = float(np.mean([len(trace.tokens) - len(trace.verdicts) / 2 for trace in traces]))
        findings.forecast = Forecaster(
            stats | {"steps": stats["steps"] - plain_steps}, drafter, len(traces), context
        ).forecast()
        findings.verdict = judge(findings.forecast, wait.share())
        if findings.changed_lines and findings.is_bit_exact:
            findings.verdict = Verdict("do not use it", "it changed a reply, which these kernels must never do")
        return traces

    def _reply(self, engine: Engine, index: int, prompt: list[int], speculation: Any) -> Output:
        row = self._rows[index]
        try:
            params = SamplingParams(
                max_tokens=self._max_tokens,
                temperature=self._temperature,
                seed=row.line,
                speculation=speculation,
                cache_salt=str(index),  # or lookup would find the replies to other prompts
            )
            engine.add_request(prompt, params, trace=speculation != "off", features=True)
        except RequestError as error:
            raise CommandError(f"the prompt on line {row.line}: {error}") from None
        outputs = []
        while engine.has_work:
            outputs += engine.step()
        if outputs[-1].error:
            raise StartupError(f"the prompt on line {row.line} failed: {outputs[-1].error}")
        return join_outputs(outputs)

    def _open_weights(self, drafter: str, folder: Path | None) -> Checkpoint | HeadWeights | None:
        if design := DRAFTERS[drafter].design_head:
            return open_head(drafter, folder, self._target, design)
        return Checkpoint(folder) if folder else None

    def _describe_memory(self, engine: Engine, weights: Checkpoint | HeadWeights | None, free_bytes: int) -> str:
        choose = partial(choose_quantization, self._config, self._backend)
        target = count_weight_bytes(self._target, self._backend, choose(is_draft=False))
        if isinstance(weights, Checkpoint):
            draft = count_weight_bytes(weights, self._backend, choose(is_draft=True))
        else:
            count = weights.num_parameters + weights.num_frozen_parameters if weights else 0
            draft = count * self._backend.dtype.itemsize
        context = engine.info.kv_cache_bytes / engine.info.kv_cache_tokens * engine.info.max_model_len
        sizes = (f"{size / GIB:.2f}" for size in (target, draft, context, free_bytes))
        return "target {}, draft {} and one full context {} GiB, of {} free".format(*sizes)

    def _run_draft(self, weights: Checkpoint | HeadWeights, traces: Sequence[Trace]) -> Iterable[DraftLogits]:
        kernels = self._backend, choose_quantization(self._config, self._backend, is_draft=True)
        limit = weights.config.max_positions
        if isinstance(weights, Checkpoint):
            return run_draft_model(weights, *kernels, [shorten(trace, limit) for trace in traces])
        cut = [one for trace in traces if trace.features and len((one := cut_to_features(trace)).tokens) <= limit]
        return run_draft_head(weights, *kernels, self._target.read_embedding(), cut) if cut else ()


def _encode(engine: Engine, preparer: RequestPreparer, row: Row) -> list[int]:
    """As the server would, but a message may have fields that only a data set knows."""
    try:
        if not row.is_chat:
            return engine.tokenizer.encode(row.fields["prompt"])
        messages = [{key: one[key] for key in one if key in Message.model_fields} for one in row.fields["messages"]]
        body = ConversationBody.parse({"messages": messages, **row.template_fields})
        chat = preparer.adapt_conversation(body.to_conversation())
        return engine.tokenizer.encode_chat(chat.messages, chat.tools, chat.variables)
    except RequestError as error:
        raise CommandError(f"the prompt on line {row.line}: {error}") from None


def _describe_context(length: int, weights: Checkpoint | HeadWeights | None) -> str:
    if weights and (own := weights.config.max_positions) < length:
        return f"it reads only the last {own:,} of the target's {length:,} tokens"
    return f"it covers the target's {length:,} tokens"
