"""Opens a head's weights, and picks the runner for them."""

from collections.abc import Callable
from pathlib import Path

from outrider.model_files.layout import read_stated_config
from outrider.models.checkpoint import Checkpoint, require_same_architecture
from outrider.models.config import ModelConfig
from outrider.models.mtp_layout import MTP_FORMAT_KEY, ships_mtp_layer
from outrider.names import MTP
from outrider.speculative.heads.checkpoint import HeadCheckpoint, HeadWeights
from outrider.speculative.heads.config import HeadConfig
from outrider.speculative.heads.eagle import EagleRunner
from outrider.speculative.heads.medusa import MedusaRunner
from outrider.speculative.heads.mtp import MtpRunner
from outrider.speculative.heads.mtp_weights import MtpConfig, MtpWeights


def open_head(
    drafter: str, folder: Path | None, target: Checkpoint, design: Callable[[ModelConfig], HeadConfig]
) -> HeadWeights:
    """Without a folder, it is the target's own MTP layer, or else random weights of the shape that `design` gives."""
    if folder:
        return open_head_folder(folder, target)
    return (
        MtpWeights(target) if drafter == MTP and ships_mtp_layer(target.folder) else HeadWeights(design(target.config))
    )


def open_head_folder(folder: Path, target: Checkpoint) -> HeadWeights:
    is_mtp_layer = MTP_FORMAT_KEY in read_stated_config(folder)
    return MtpWeights(target, folder) if is_mtp_layer else HeadCheckpoint(folder, target.config)


def open_head_replacement(folder: Path, head: HeadConfig, target: Checkpoint) -> HeadWeights:
    weights = open_head_folder(folder, target)
    require_same_architecture(folder, weights.head, head)
    return weights


def runner_type(head: HeadConfig) -> type[EagleRunner | MedusaRunner]:
    if isinstance(head, MtpConfig):
        return MtpRunner
    return MedusaRunner if head.num_parallel else EagleRunner
