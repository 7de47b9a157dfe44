"""Names for drafters and for their lines of versions. It does not import torch.

A lineage is one drafter's weights over time: `eagle` for those that all traffic shares, `eagle/sql` for a domain's.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from outrider.errors import StartupError
from outrider.hub import fetch_model, is_head
from outrider.model_files.json_files import read_json

MODEL, EAGLE, MTP, MEDUSA, SELF, LOOKAHEAD = "model", "eagle", "mtp", "medusa", "self", "lookahead"
HEADS = (EAGLE, MTP, MEDUSA)
TRAINED = (MODEL, *HEADS)  # the first that is loaded is the main drafter
BUILT_IN = (*HEADS, SELF, LOOKAHEAD)  # names that stand for a drafter with no files

SHARED = ""  # the domain of requests that have none
DOMAIN_RULE = "must be 1 to 40 letters, digits, hyphens or underscores"
DEFAULT_DOMAIN_MEMORY_GB = 1.0


def find_drafts(names: Iterable[str | Path]) -> dict[str, Path | None]:
    """Each drafter that the names ask for, with its folder. A head without one starts from nothing."""
    drafts: dict[str, Path | None] = {}
    for name in names:
        folder = None if name in BUILT_IN else fetch_model(name).absolute()
        drafter = _identify(folder) if folder else str(name)
        if drafter in drafts:
            raise StartupError(f"{name} would be a second {drafter} drafter; one of each kind can be loaded")
        drafts[drafter] = folder
    return drafts


def main_drafter(drafters: Collection[str]) -> str | None:
    """The one that has a draft for each domain, and whose version replies report."""
    return next((name for name in TRAINED if name in drafters), None)


def is_domain(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,40}", name) is not None


def join_lineage(drafter: str, domain: str | None) -> str:
    return f"{drafter}/{domain}" if domain else drafter


def split_lineage(lineage: str) -> tuple[str, str]:
    drafter, _, domain = lineage.partition("/")
    return drafter, domain


def count_domains(memory_gb: float, num_parameters: int) -> int:
    """How many drafts fit, at the two bytes a parameter in which they are stored."""
    return int(memory_gb * 2**30 // (2 * num_parameters))


def _identify(folder: Path) -> str:
    config = read_json(folder / "config.json")
    if not is_head(config):
        return MODEL
    if "medusa_num_heads" in config:
        return MEDUSA
    taps = config.get("eagle_aux_hidden_state_layer_ids")
    return MTP if isinstance(taps, list) and len(taps) == 1 else EAGLE
