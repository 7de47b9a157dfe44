"""Builds the Serve applications. `serving`, `drafting` and `training` are import paths for `serve deploy` and KubeRay.

Their arguments are the options of `outrider serve`, as in its YAML file. OUTRIDER_* variables fill in the rest.
"""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import serve

from outrider.errors import StartupError
from outrider_cluster.config.loading import load_arguments
from outrider_cluster.config.resolved import ResolvedSettings, resolve_for_cluster
from outrider_cluster.deployments.address_book import router_config
from outrider_cluster.deployments.discovery import DRAFTING, SERVING, TRAINING
from outrider_cluster.deployments.draft import Draft
from outrider_cluster.deployments.gateway import Gateway
from outrider_cluster.deployments.target import Target
from outrider_cluster.deployments.trainer import Trainer
from outrider_cluster.process_setup import NORMAL_PRIORITY
from outrider_cluster.startup_events import StartupEvents

__all__ = ["drafting", "serving", "training"]

_STREAMS_PER_GATEWAY = 128
_START_ATTEMPTS = 3


def serving(arguments: dict[str, Any]) -> serve.Application:
    settings = load_arguments(arguments)
    if settings.ssl_certfile or settings.ssl_keyfile:  # the proxy is not the application's to set up
        raise StartupError("ssl_certfile and ssl_keyfile belong in the Serve config's http_options, not in its args")
    return ApplicationBuilder(resolve_for_cluster(settings)).serving()


def drafting(arguments: dict[str, Any]) -> serve.Application:
    resolved = resolve_for_cluster(load_arguments(arguments))
    if not resolved.is_split:
        raise StartupError("draft replicas need placement: split")
    return ApplicationBuilder(resolved).drafting()


def training(arguments: dict[str, Any]) -> serve.Application:
    resolved = resolve_for_cluster(load_arguments(arguments))
    if not resolved.trains:
        raise StartupError("a trainer needs a draft model or a head, and learn: true")
    return ApplicationBuilder(resolved).training()


@dataclass(frozen=True)
class ApplicationBuilder:
    resolved: ResolvedSettings
    # These two are given only by the local launcher.
    events: StartupEvents = StartupEvents(None)  # noqa: RUF009 (it has no state without a path)
    logs: Path | None = None

    def serving(self, target_runtime_env: dict[str, Any] | None = None) -> serve.Application:
        settings = self.resolved.settings
        target = self._deployment(Target, "target", settings.target_gpus, settings.drain_seconds, target_runtime_env)
        target = target.options(request_router_config=router_config("target"))
        if settings.tensor_parallel > 1:
            # Ray refuses an empty bundle.
            bundle = {"GPU": settings.target_gpus} if settings.target_gpus else {"memory": 1}
            bundles = [bundle | self._resources("target"), *[bundle] * (settings.tensor_parallel - 1)]
            target = target.options(placement_group_bundles=bundles, placement_group_strategy="STRICT_PACK")
        # The gateway bounds the load itself. A bound here would queue health checks and 429s behind streams.
        gateway = self._deployment(serve.ingress()(Gateway), "gateway", 0, settings.drain_seconds)
        application: serve.Application = gateway.options(max_ongoing_requests=1_000_000).bind(
            self.resolved, self.events, target.bind(self.resolved, self.events)
        )
        return application

    def drafting(self) -> serve.Application:
        draft = self._deployment(Draft, "draft", self.resolved.settings.draft_gpus, 0)
        draft = draft.options(request_router_config=router_config("draft"))
        application: serve.Application = draft.bind(self.resolved, self.events)
        return application

    def training(self) -> serve.Application:
        trainer = self._deployment(Trainer, "trainer", self.resolved.settings.trainer_gpus, 0)
        application: serve.Application = trainer.bind(self.resolved)
        return application

    def deploy(self) -> None:
        """Returns once requests can be served. Raises RuntimeError if a gateway or a target cannot start."""
        if self.resolved.is_split:
            draft = serve.RunTarget(self.drafting(), DRAFTING, route_prefix=None)
            serve.run_many([draft], wait_for_applications_running=False)
        serve.run(self.serving(), name=SERVING)
        if self.resolved.trains:  # last, so that it takes no node that a target needs
            trainer = serve.RunTarget(self.training(), TRAINING, route_prefix=None)
            serve.run_many([trainer], wait_for_applications_running=False)

    def submit(self, target_runtime_env: dict[str, Any] | None) -> None:
        """Starts every application and waits for none. For one machine, where each replica's place is certain."""
        targets = [serve.RunTarget(self.serving(target_runtime_env), SERVING)]
        if self.resolved.is_split:
            targets.append(serve.RunTarget(self.drafting(), DRAFTING, route_prefix=None))
        if self.resolved.trains:
            targets.append(serve.RunTarget(self.training(), TRAINING, route_prefix=None))
        serve.run_many(targets, wait_for_applications_running=False)

    def _deployment(
        self, replica: type, role: str, gpus: float, drain_seconds: float, runtime_env: dict[str, Any] | None = None
    ) -> Any:
        # A replica that reserves no GPU sees all GPUs of its node. No CPU is reserved: the engine picks its threads.
        actor: dict[str, Any] = {"num_cpus": 0, "num_gpus": gpus, "resources": self._resources(role)}
        if not self.logs:  # the local launcher sets the priority for its whole Ray
            actor["runtime_env"] = {"env_vars": NORMAL_PRIORITY}
        elif runtime_env:
            actor["runtime_env"] = runtime_env
        return serve.deployment(
            replica,
            **self._scale(role),
            health_check_period_s=5,
            graceful_shutdown_wait_loop_s=0.2,
            graceful_shutdown_timeout_s=drain_seconds + 1,
            max_constructor_retry_count=1 if self.logs else _START_ATTEMPTS,
            logging_config=logging_config(self.logs),
            ray_actor_options=actor,
        )

    def _resources(self, role: str) -> dict[str, float]:
        return {f"outrider_{role}": 1} if self.resolved.settings.node_groups else {}

    def _scale(self, role: str) -> dict[str, Any]:
        least, most = self.resolved.settings.replica_range(role)
        if least == most:
            return {"num_replicas": least}
        signal: dict[str, Any] = {"policy": {"policy_function": "outrider_cluster.scaling:follow_load"}}
        if role == "gateway":
            signal = {"target_ongoing_requests": _STREAMS_PER_GATEWAY}
        return {"autoscaling_config": {"min_replicas": least, "max_replicas": most} | signal}


def logging_config(logs: Path | None) -> dict[str, Any]:
    return {"enable_access_log": False, "encoding": "JSON", "logs_dir": logs and str(logs)}


def wait_until_settled(resolved: ResolvedSettings, seconds: float = math.inf) -> list[str]:
    """Waits for the drafts and the trainer to start or fail. Returns the applications that are not running."""
    wanted = [name for name, is_wanted in ((DRAFTING, resolved.is_split), (TRAINING, resolved.trains)) if is_wanted]
    return wait_for_applications(wanted, seconds)


def wait_for_applications(names: list[str], seconds: float = math.inf, period_s: float = 0.25) -> list[str]:
    """Waits for them to start or fail. Returns those that are not running."""
    deadline = time.monotonic() + seconds
    while is_starting(states := read_states(names)) and time.monotonic() < deadline:
        time.sleep(period_s)
    return [name for name, state in states.items() if state != "RUNNING"]


def read_states(names: list[str]) -> dict[str, str]:
    applications = serve.status().applications
    return {name: applications[name].status for name in names}


def is_starting(states: dict[str, str]) -> bool:
    return not {"NOT_STARTED", "DEPLOYING"}.isdisjoint(states.values())
