"""What the other replicas need to know about the target model."""

import asyncio
from dataclasses import dataclass

from outrider_cluster.config.resolved import LearningSetup, ResolvedSettings
from outrider_cluster.deployments.discovery import ServeDiscovery
from outrider_learning.storage.fingerprint import ModelFacts


@dataclass(frozen=True)
class TargetFacts:
    """The other replicas ask a target for these, so that only targets download its weights."""

    model: ModelFacts
    vocab_size: int
    max_model_len: int
    max_domains: int
    adapter_domains: frozenset[str]
    end_tokens: frozenset[int]


async def ask_target(resolved: ResolvedSettings) -> tuple[TargetFacts, LearningSetup]:
    """Waits for a target replica, and returns its facts and this node's learning setup."""
    target: TargetFacts = await ServeDiscovery().wait_for("target", "facts")
    return target, await asyncio.to_thread(resolved.find_learning, target.model)
