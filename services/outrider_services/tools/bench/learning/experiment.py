"""The measurements of a learning run. Only the training requests are logged."""

import asyncio
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import httpx
from rich.console import Console

from outrider.outputs import BASE_VERSION
from outrider_services.tools.admin_client.client import AdminClient
from outrider_services.tools.admin_client.display import follow_job
from outrider_services.tools.bench.endpoint import Endpoint, fresh_salt
from outrider_services.tools.bench.figures import summarise
from outrider_services.tools.bench.learning.results import (
    CHAIN,
    CurvePoint,
    Interference,
    LearningResults,
    SwapTiming,
    WallClockTiming,
    top1_agreement,
)
from outrider_services.tools.bench.learning.stages import Stage
from outrider_services.tools.bench.plan import make_plan, turn_order
from outrider_services.tools.bench.runner import FinishedRound, LoadRunner, RequestSample, run_closed_loop
from outrider_services.tools.bench.settings import Settings
from outrider_services.tools.bench.stream import Reply
from outrider_services.tools.bench.workload import Row
from outrider_services.tools.errors import CommandError
from outrider_services.tools.terminal import progress_bar

_CLIENTS = 16
_WALL_CLOCK_ROUNDS = 5
_MAX_LOADED_ROUNDS = 40
_SWITCH_DELAY_S = 1  # for the trainer to see that it was paused or resumed
_SWAP_STREAM_REPLIES = 6  # the stream is this many replies long, to outlast a load


class LearningExperiment:
    def __init__(
        self,
        client: httpx.AsyncClient,
        endpoint: Endpoint,
        admin: AdminClient,
        console: Console,
        results: LearningResults,
    ) -> None:
        self._client = client
        self._endpoint = endpoint
        self._admin = admin
        self._console = console
        self._results = results
        self._salt = fresh_salt()  # of the training requests, whose replies the lookup drafter remembers
        self._training_endpoint = endpoint.for_training().with_body("training", cache_salt=self._salt)
        self._num_sent = 0
        self._first_texts: dict[str, list[str]] = {}

    async def run(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            await self._measure_acceptance(stage)
        for index, stage in enumerate(stages):
            for rows in stage.steps:
                # Jobs wait for the end of each step, so that the curve's points are where they are said to be.
                self._pause(True)
                seconds = await self._send_training_requests(stage, rows)
                job = self._admin.post("jobs")
                if rows is stages[0].steps[0]:
                    await self._train_under_load(job, len(rows) / seconds / 2, stage.spare or stage.held_out)
                self._finish_job(job)
                await self._measure_acceptance(stage)
            self._results.stages.append((stage.name, self._num_sent))
            # The next workload is measured for its starting point, and the first for what the draft has forgotten.
            for other in [*stages[index + 1 : index + 2], *stages[: bool(index)]]:
                await self._measure_acceptance(other)
            if self._active() != BASE_VERSION:
                await self._measure_wall_clock(stage)
        if self._active() != BASE_VERSION:
            await self._measure_swap(stages[0].held_out[0])

    async def _send_training_requests(self, stage: Stage, rows: Sequence[Row]) -> float:
        started = time.perf_counter()
        await self._send(f"Sending {len(rows)} requests of {stage.name}", self._training_endpoint, rows, _CLIENTS)
        self._num_sent += len(rows)
        return time.perf_counter() - started

    def _finish_job(self, job: dict[str, Any]) -> None:
        self._pause(False)
        job = follow_job(self._admin, job)
        self._results.jobs.append(job | {"requests": self._num_sent})
        self._console.print(f"{job['state'].capitalize()}: {job['reason']}")
        self._admin.wait_until_serving()

    async def _measure_acceptance(self, stage: Stage) -> None:
        endpoint = self._with_step_times(self._endpoint.with_body("chain", speculation=CHAIN))
        # One at a time: beside another request's prefill a step may get no draft, which would count as a miss.
        replies = await self._send(f"Measuring {stage.name}", endpoint, stage.held_out, 1)
        texts = [reply.text for reply in replies]
        point = CurvePoint(
            workload=stage.name,
            requests=self._num_sent,
            draft_version=self._active(),
            agreement=top1_agreement(replies),
            tokens_per_step=sum(reply.tokens for reply in replies) / sum(reply.steps or 0 for reply in replies),
            same_text=sum(map(str.__eq__, texts, self._first_texts.setdefault(stage.name, texts))),
            prompts=len(replies),
        )
        self._results.points.append(point)
        self._console.print(
            f"{stage.name}: agreement {point.agreement or 0:.3f}, {point.tokens_per_step:.2f} tokens a step"
        )

    async def _measure_wall_clock(self, stage: Stage) -> None:
        """Times one client on the base and the learned draft in turn. In both, lookup knows the training replies."""
        self._console.print(f"Timing {stage.name}")
        endpoints = {
            False: self._endpoint.with_body("model", speculation={"drafter": self._admin.main_drafter()}),
            True: self._endpoint.with_body("auto", cache_salt=self._salt),
        }
        runner, learned = LoadRunner(self._client, [], stage.held_out, lambda: None), self._active()
        rounds: dict[bool, list[FinishedRound]] = {with_lookup: [] for with_lookup in endpoints}
        for index, plan in enumerate(make_plan(Settings(per_client=2, rounds=str(_WALL_CLOCK_ROUNDS)), 1)):
            for finished in rounds.values():
                finished.append(FinishedRound(plan, {}))
            for version in turn_order([BASE_VERSION, learned], index):
                self._admin.post("drafts", "pin", version=version)
                self._admin.wait_until_serving()
                for with_lookup, endpoint in endpoints.items():
                    rounds[with_lookup][-1].turns[version] = _require_success(await runner.run_turn(endpoint, plan))
        self._admin.post("drafts", "unpin")
        self._admin.wait_until_serving()
        for with_lookup, finished in rounds.items():
            [result] = summarise(finished, [BASE_VERSION, learned])
            speed_up = result.speed_ups[learned][BASE_VERSION].decode
            before, after = result.figures.values()
            self._results.wall_clock.append(WallClockTiming(stage.name, with_lookup, before, after, speed_up))

    async def _train_under_load(self, job: dict[str, Any], rate: float, rows: Sequence[Row]) -> None:
        """Sends the same Poisson arrivals twice a round, with learning paused and running, until the job ends."""
        settings, old = self._endpoint.settings, self._active()
        load = replace(settings, rate=settings.rate or str(rate), duration=settings.duration or "30")
        runner, rounds = LoadRunner(self._client, [], rows, lambda: None), []
        arms = ["paused", "training"]
        for index, plan in enumerate(make_plan(replace(load, rounds=str(_MAX_LOADED_ROUNDS)), len(rows))):
            self._console.print(f"Training under load: {job['phase'] or job['state']} {job['progress']:.0%}")
            turns = {}
            for name in turn_order(arms, index):
                self._pause(name == "paused")
                await asyncio.sleep(_SWITCH_DELAY_S)
                turns[name] = _require_success(await runner.run_turn(self._endpoint, plan))
            rounds.append(FinishedRound(plan, turns))
            if (job := self._admin.get("jobs", job["id"]))["state"] not in ("queued", "running"):
                break
        [result] = summarise(rounds, arms)
        # A new draft is faster, which would hide a slowdown.
        [before_swap] = summarise([_served_by(old, finished) for finished in rounds], arms)
        ratio = before_swap.speed_ups["training"]["paused"].decode
        paused, training = result.figures.values()
        self._results.interference = Interference(float(load.rate or 0), len(rounds), paused, training, ratio)

    async def _measure_swap(self, row: Row) -> None:
        self._console.print("Timing a swap")
        length = _SWAP_STREAM_REPLIES * self._endpoint.settings.max_tokens
        endpoint = self._with_step_times(
            self._endpoint.with_body("swap", speculation=4, max_tokens=length, ignore_eos=True)
        )
        [without_swap] = _require_success(await run_closed_loop(self._client, endpoint, [row], 1, lambda: None))
        streaming = asyncio.create_task(run_closed_loop(self._client, endpoint, [row], 1, lambda: None))
        await asyncio.sleep(without_swap.finish_s / 8)
        await asyncio.to_thread(self._admin.post, "drafts", "pin", version=BASE_VERSION)
        [swapped] = _require_success(await streaming)
        self._admin.post("drafts", "unpin")
        self._admin.wait_until_serving()
        if _version(swapped) == BASE_VERSION:  # or the stream ended before the swap
            steps = _step_times(swapped)
            self._results.swap = SwapTiming(statistics.median(steps), max(steps), max(_step_times(without_swap)))

    async def _send(self, label: str, endpoint: Endpoint, rows: Sequence[Row], clients: int) -> list[Reply]:
        if not self._console.is_terminal:
            self._console.print(label)
        with progress_bar(self._console) as progress:
            task = progress.add_task(label, total=len(rows))
            samples = await run_closed_loop(self._client, endpoint, rows, clients, lambda: progress.advance(task))
        return [sample.reply for sample in _require_success(samples) if sample.reply]

    def _with_step_times(self, endpoint: Endpoint) -> Endpoint:
        return replace(endpoint, settings=replace(endpoint.settings, logprobs=True))

    def _pause(self, paused: bool) -> None:
        self._admin.post("learning", paused=paused)

    def _active(self) -> str:
        return str(self._admin.get("drafts")["active"])


def _require_success(samples: list[RequestSample]) -> list[RequestSample]:
    if failed := next((sample for sample in samples if sample.error), None):
        raise CommandError(f"the request on line {failed.row.line} failed: {failed.error}")
    return samples


def _version(sample: RequestSample) -> str | None:
    return sample.reply.speculation["draft_version"] if sample.reply and sample.reply.speculation else None


def _served_by(version: str, finished: FinishedRound) -> FinishedRound:
    kept = [all(_version(sample) == version for sample in same) for same in zip(*finished.turns.values(), strict=True)]
    turns = {
        arm: [sample for sample, keep in zip(turn, kept, strict=True) if keep] for arm, turn in finished.turns.items()
    }
    return FinishedRound(finished.plan, turns)


def _step_times(sample: RequestSample) -> list[float]:
    """Returns the times between steps, without the second step, in which the draft prefills the prompt."""
    times = [seconds for seconds, _ in sample.reply.timeline[1:]] if sample.reply else []
    return [later - earlier for earlier, later in pairwise(times)] or [0.0]
