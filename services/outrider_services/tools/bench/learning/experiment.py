"""A learning run's steps: send traffic, run a job, and read what the server has gained."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from outrider.outputs import BASE_VERSION
from outrider_learning.registry.gain import Gain
from outrider_services.tools.admin_client.client import AdminClient
from outrider_services.tools.admin_client.display import format_speed_up
from outrider_services.tools.admin_client.waiting import NotMeasured, follow_job, measure_gain
from outrider_services.tools.bench.endpoint import Endpoint, open_client
from outrider_services.tools.bench.learning.costs import measure_interference, measure_swap
from outrider_services.tools.bench.learning.results import LearningResults
from outrider_services.tools.bench.learning.stages import Stage
from outrider_services.tools.bench.runner import require_success, run_closed_loop
from outrider_services.tools.bench.workload import Row
from outrider_services.tools.terminal import progress_bar

_CLIENTS = 16


class LearningExperiment:
    def __init__(self, endpoint: Endpoint, admin: AdminClient, console: Console, results: LearningResults) -> None:
        self._endpoint = endpoint  # its requests are not logged
        self._training_endpoint = endpoint.for_training()
        self._admin = admin
        self._console = console
        self._results = results
        self._num_sent = 0

    def run(self, stages: Sequence[Stage], *, measures_costs: bool) -> None:
        first = stages[0]
        for stage in stages:
            for rows in stage.steps:
                # Jobs wait for the end of each step, so that the curve's points are where they are said to be.
                self._admin.post("learning", paused=True)
                rate = asyncio.run(self._send_traffic(stage.name, rows))
                job = self._admin.post("jobs")
                if measures_costs and rows is first.steps[0]:
                    self._results.interference = asyncio.run(
                        measure_interference(self._endpoint, self._admin, self._console, job, rate / 2, first.spare)
                    )
                self._read_gain(stage.name, self._finish_job(job))
        if measures_costs and self._admin.get("drafts")["active"] != BASE_VERSION:
            self._console.print("Timing a swap")
            self._results.swap = asyncio.run(measure_swap(self._endpoint, self._admin, first.spare[0]))

    async def _send_traffic(self, workload: str, rows: Sequence[Row]) -> float:
        """Returns the requests a second that the server reached."""
        label, started = f"Sending {len(rows)} requests of {workload}", time.perf_counter()
        if not self._console.is_terminal:
            self._console.print(label)
        async with open_client(self._endpoint.settings.timeout) as client:
            with progress_bar(self._console) as progress:
                task = progress.add_task(label, total=len(rows))
                require_success(
                    await run_closed_loop(
                        client, self._training_endpoint, rows, _CLIENTS, lambda: progress.advance(task)
                    )
                )
        self._num_sent += len(rows)
        self._results.stages[workload] = self._num_sent
        return len(rows) / (time.perf_counter() - started)

    def _finish_job(self, job: dict[str, Any]) -> dict[str, Any]:
        self._admin.post("learning", paused=False)
        job = follow_job(self._admin, job)
        self._results.jobs.append(job | {"requests": self._num_sent})
        self._console.print(f"{job['state'].capitalize()}: {job['reason']}", soft_wrap=True)
        self._admin.wait_until_serving()
        return job

    def _read_gain(self, workload: str, job: dict[str, Any]) -> None:
        answer = self._admin.get("gain")
        self._results.training = answer["training"]
        # After a rejected job the last step's gain is still current, but it lacks this step's traffic.
        if not answer["current"] or answer["measured"] < (job["started"] or job["finished"]):
            try:
                answer = measure_gain(self._admin)
            except NotMeasured as error:
                self._console.print(f"error: after {self._num_sent} requests, {error}", style="red", soft_wrap=True)
                return
        gain = {name: answer[name] for name in Gain.model_fields}
        self._results.gains.append(gain | {"workload": workload, "requests": self._num_sent})
        self._console.print(f"After {self._num_sent} requests: {format_speed_up(gain, 'over_base')} over a new server")
