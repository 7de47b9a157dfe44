"""Turns a model's name into a local folder. Imports neither torch nor transformers, so a launcher can call it early."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from outrider.errors import StartupError, first_line

SUPPORTED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_METADATA_PATTERNS = ["config.json", "generation_config.json", "*token*.json", "*.safetensors.index.json"]
_TOKENIZER_PATTERNS = ["chat_template.*", "vocab.json", "merges.txt", "tokenizer.model"]
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


def fetch_model(name: str | Path) -> Path:
    """The folder of a supported checkpoint, downloaded with a progress bar unless it is complete on disk."""
    if os.path.isdir(path := os.path.expanduser(name)):  # noqa: PTH111, PTH112 (pathlib raises on odd names)
        folder = Path(path).resolve()
        _check_family(folder, str(name))
    else:
        folder = _find_cached(str(name)) or _download(str(name))
    if missing := [file.name for file in weight_files(folder) if not file.is_file()]:
        raise StartupError(f"{name} has no {missing[0]}: only safetensors weights are loaded")
    return folder


def fetch_tokenizer(name: str | Path) -> Path:
    """A folder with all of a model but its weights."""
    if os.path.isdir(os.path.expanduser(name)):  # noqa: PTH111, PTH112
        return fetch_model(name)
    return _find_cached(str(name)) or _download(str(name), with_weights=False)


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub name may end in @ and a branch, tag or commit. A folder's name is kept whole."""
    repository, _, revision = name.partition("@")
    return (repository, revision) if revision and not os.path.isdir(os.path.expanduser(name)) else (name, None)  # noqa: PTH111, PTH112


def weight_files(folder: Path) -> list[Path]:
    if not (folder / _SHARD_INDEX).is_file():
        return [folder / _SINGLE_FILE]
    weight_map = read_json(folder / _SHARD_INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StartupError(f"{folder / _SHARD_INDEX} has no weight_map")
    return [folder / name for name in sorted(set(map(str, weight_map.values())))]


def companion_files(folder: Path) -> list[Path]:
    """What a model needs beside its weights."""
    patterns = [*_METADATA_PATTERNS, *_TOKENIZER_PATTERNS]
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def read_json(path: Path) -> dict[str, object]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def is_head(config: Mapping[str, object]) -> bool:
    """Whether a config.json describes a head on a target's hidden states, rather than a whole model."""
    markers = ("draft_vocab_size", "speculators_model_type", "medusa_num_heads")
    return any(key in config for key in markers) or "eagle" in str(config.get("architectures")).lower()


def _find_cached(name: str) -> Path | None:
    """A complete earlier download. Using it keeps a warm start off the network, and the weights from changing."""
    try:
        folder = _snapshot(name, _METADATA_PATTERNS, local_files_only=True)
    except (OSError, ValueError):
        return None
    if not all(file.is_file() for file in (folder / "config.json", *weight_files(folder))):
        return None
    if not (is_head(read_json(folder / "config.json")) or (folder / "tokenizer_config.json").is_file()):
        return None
    _check_family(folder, name)
    return folder


def _download(name: str, *, with_weights: bool = True) -> Path:
    try:
        folder = _snapshot(name, _METADATA_PATTERNS + _TOKENIZER_PATTERNS)
        _check_family(folder, name)  # before gigabytes are fetched
        if not with_weights:
            return folder
        print(f"Downloading {name}", file=sys.stderr, flush=True)  # the hub's bars do not name it
        return _snapshot(name, [file.name for file in weight_files(folder)])
    except StartupError:
        raise
    except errors.GatedRepoError as error:
        raise StartupError(f"{name} is gated: accept its licence on the hub and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError("{} has no revision {!r}".format(*split_revision(name))) from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise StartupError(f"{name} is neither a folder nor a model on the Hugging Face hub") from error
    except Exception as error:  # the hub passes on whatever its HTTP client raises
        cause = first_line(error).rstrip(".")
        raise StartupError(
            f"{name} is not a folder, and downloading it failed: {cause}; check the name, the network and HF_TOKEN"
        ) from error


def _snapshot(name: str, patterns: list[str], *, local_files_only: bool = False) -> Path:
    repository, revision = split_revision(name)
    return Path(
        snapshot_download(repository, revision=revision, allow_patterns=patterns, local_files_only=local_files_only)
    )


def _check_family(folder: Path, name: str) -> None:
    config = read_json(folder / "config.json")
    if not is_head(config) and (family := config.get("model_type")) not in SUPPORTED_FAMILIES:
        raise StartupError(f"{name} is a {family} model; supported are {', '.join(SUPPORTED_FAMILIES)}")
