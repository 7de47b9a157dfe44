"""Opens a head's weights, and picks the runner for them."""

from collections.abc import Callable
from pathlib import Path

from outrider.models.checkpoint import require_same_architecture
from outrider.models.config import ModelConfig
from outrider.speculative.heads.checkpoint import HeadCheckpoint, HeadWeights
from outrider.speculative.heads.config import HeadConfig
from outrider.speculative.heads.eagle import EagleRunner
from outrider.speculative.heads.medusa import MedusaRunner


def open_head(folder: Path | None, target: ModelConfig, design: Callable[[ModelConfig], HeadConfig]) -> HeadWeights:
    """Without a folder, it has the shape that `design` gives and random weights."""
    return HeadCheckpoint(folder, target) if folder else HeadWeights(design(target))


def open_head_replacement(folder: Path, head: HeadConfig, target: ModelConfig) -> HeadCheckpoint:
    checkpoint = HeadCheckpoint(folder, target)
    require_same_architecture(folder, checkpoint.head, head)
    return checkpoint


def runner_type(head: HeadConfig) -> type[EagleRunner | MedusaRunner]:
    return MedusaRunner if head.num_parallel else EagleRunner
