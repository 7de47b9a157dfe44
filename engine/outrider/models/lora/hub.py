"""Turns an adapter's path or hub name into a folder. It imports no torch, so a launcher can call it early."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from outrider.errors import StartupError
from outrider.model_files.layout import ADAPTER_CONFIG
from outrider.model_files.lora_config import LoraConfig
from outrider.models.hub import explaining_errors
from outrider.models.model_names import find_path, split_revision, strip_host

ADAPTER_WEIGHTS = "adapter_model.safetensors"


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"adapter {name}: {error}") from error


def fetch_adapter(source: str | Path) -> Path:
    """Returns a folder with both of an adapter's files, and with options that are supported."""
    source = str(source)
    folder = find_path(source) or _find_cached(strip_host(source)) or _download(strip_host(source))
    if not folder.is_dir():
        raise StartupError(f"{source} is a file; give the folder that holds {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}")
    if not os.access(folder, os.X_OK):
        raise StartupError(f"cannot read {source}: Permission denied")
    if not os.path.lexists(folder / ADAPTER_CONFIG):
        raise StartupError(f"{source} has no {ADAPTER_CONFIG}, so it is not an adapter in PEFT's format")
    LoraConfig(folder / ADAPTER_CONFIG)
    if not os.path.lexists(folder / ADAPTER_WEIGHTS):
        raise StartupError(f"{source} has no {ADAPTER_WEIGHTS}; only safetensors weights are loaded, and no .bin")
    return folder


def _find_cached(name: str) -> Path | None:
    """Using an earlier download keeps a warm start off the network, and the weights from changing."""
    with suppress(OSError, ValueError):
        folder = _call_hub(name, local_files_only=True)
        if (folder / ADAPTER_CONFIG).is_file() and (folder / ADAPTER_WEIGHTS).is_file():
            return folder
    return None


def _download(name: str) -> Path:
    with explaining_errors(name, f"{name} is not a folder"):
        return _call_hub(name, local_files_only=False)


def _call_hub(name: str, *, local_files_only: bool) -> Path:
    (repository, revision), files = split_revision(name), [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    return Path(
        snapshot_download(repository, revision=revision, allow_patterns=files, local_files_only=local_files_only)
    )
