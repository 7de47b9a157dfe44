"""Finds a head's weights, and the executor that runs them."""

from pathlib import Path

from outrider.models.config import ModelConfig
from outrider.speculative.heads.checkpoint import HeadCheckpoint, HeadWeights
from outrider.speculative.heads.config import HeadConfig, design_head
from outrider.speculative.heads.eagle import EagleRunner
from outrider.speculative.heads.medusa import MedusaRunner
from outrider.speculative.versions.weights import require_same_fields


def open_head(drafter: str, folder: Path | None, target: ModelConfig) -> HeadWeights:
    return HeadCheckpoint(folder, target) if folder else HeadWeights(design_head(drafter, target))


def open_head_successor(folder: Path, head: HeadConfig, target: ModelConfig) -> HeadCheckpoint:
    checkpoint = HeadCheckpoint(folder, target)
    require_same_fields(folder, checkpoint.head, head)
    return checkpoint


def runner_type(head: HeadConfig) -> type[EagleRunner | MedusaRunner]:
    return MedusaRunner if head.num_parallel else EagleRunner
