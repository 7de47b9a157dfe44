"""Finds a head's weights, and the executor that runs them."""

from pathlib import Path

from outrider.heads.checkpoint import HeadCheckpoint, HeadWeights
from outrider.heads.config import HeadConfig, design_head
from outrider.heads.eagle import EagleExecutor
from outrider.heads.medusa import MedusaExecutor
from outrider.models.config import ModelConfig
from outrider.swapping import require_same_fields


def open_head(drafter: str, folder: Path | None, target: ModelConfig) -> HeadWeights:
    return HeadCheckpoint(folder, target) if folder else HeadWeights(design_head(drafter, target))


def open_head_successor(folder: Path, head: HeadConfig, target: ModelConfig) -> HeadCheckpoint:
    checkpoint = HeadCheckpoint(folder, target)
    require_same_fields(folder, checkpoint.head, head)
    return checkpoint


def executor_type(head: HeadConfig) -> type[EagleExecutor | MedusaExecutor]:
    return MedusaExecutor if head.num_parallel else EagleExecutor
