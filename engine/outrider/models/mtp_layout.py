"""Where a checkpoint has its multi-token prediction (MTP) layer, and how a learned version of it is marked.

It does not import torch.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outrider.model_files.layout import find_tensors, read_stated_config
from outrider.models.families.base import find_family, text_settings
from outrider.models.families.qwen3_5 import Qwen35
from outrider.models.support import unsupported

PREFIX = "mtp."
LAYER = f"{PREFIX}layers.0"
MTP_FORMAT_KEY, MTP_FORMAT_VERSION = "outrider_mtp_layer", 1


def has_mtp_design(model_type: object) -> bool:
    """Whether models of this type are published with the MTP layer that speculative/heads/mtp.py computes."""
    return isinstance(find_family(model_type), Qwen35)


def ships_mtp_layer(model: Path) -> bool:
    """The tensors decide, because a fine-tune or a quantizer often drops them and keeps the config's count of them."""
    model_type = text_settings(read_stated_config(model)).get("model_type")
    if not (has_mtp_design(model_type) and (family := find_family(model_type))):
        return False
    return any((family.rename_tensor(name) or "").startswith(PREFIX) for name in find_tensors(model))


def check_mtp_format(folder: Path, content: Mapping[str, Any]) -> None:
    if (found := content[MTP_FORMAT_KEY]) != MTP_FORMAT_VERSION:
        raise unsupported(folder, f"the MTP layer's format {found!r:.100} of a later release")
