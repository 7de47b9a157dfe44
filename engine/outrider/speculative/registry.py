"""Finds every drafter in drafters/, and tells which one a name or a folder asks for. It does not import torch."""

import importlib
import pkgutil
from collections.abc import Collection, Iterable
from pathlib import Path

from outrider.errors import StartupError
from outrider.model_files.layout import read_stated_config
from outrider.models.hub import fetch_model
from outrider.speculative import drafters
from outrider.speculative.drafters.spec import DrafterSpec


def _find_specs() -> dict[str, DrafterSpec]:
    names = (f"{drafters.__name__}.{module.name}" for module in pkgutil.iter_modules(drafters.__path__))
    specs = [spec for name in names for spec in getattr(importlib.import_module(name), "DRAFTERS", ())]
    return {spec.name: spec for spec in sorted(specs, key=lambda spec: spec.order)}


DRAFTERS = _find_specs()
# The drafters with weights. The first of them that is loaded is the main drafter.
TRAINED = tuple(name for name, spec in reversed(DRAFTERS.items()) if spec.matches)
HEADS = tuple(name for name in TRAINED if DRAFTERS[name].design_head)
# The names that `--draft` takes in place of a folder.
BUILT_IN = (*HEADS, *(name for name, spec in reversed(DRAFTERS.items()) if not (spec.matches or spec.is_always_on)))


def find_drafts(names: Iterable[str | Path]) -> dict[str, Path | None]:
    """Returns each drafter that the names ask for, with its folder, which is downloaded if need be."""
    drafts: dict[str, Path | None] = {}
    for name in names:
        folder = None if name in BUILT_IN else fetch_model(name).absolute()
        drafter = _identify(folder) if folder else str(name)
        if drafter in drafts:
            raise StartupError(f"{name} would be a second {drafter} drafter; one of each kind can be loaded")
        drafts[drafter] = folder
    return drafts


def main_drafter(loaded: Collection[str]) -> str | None:
    """Returns the drafter that has a draft for each domain, and whose version replies report."""
    return next((name for name in TRAINED if name in loaded), None)


def _identify(folder: Path) -> str:
    config = read_stated_config(folder)
    return next(name for name, spec in DRAFTERS.items() if spec.matches and spec.matches(config))
