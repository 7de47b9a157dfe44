"""Finds the GGUF model that a name asks for, in a folder or on the hub. It imports neither torch nor transformers."""

import glob
import sys
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import get_cached_repo_tree, list_repo_files, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from outrider.model_files.gguf.names import choose_model, list_models, list_parts, match_tag
from outrider.models.model_names import HubName


def find_in_folder(folder: Path, name: str, tag: str | None) -> Path | None:
    """Without a tag, returns None unless the folder's only weights are GGUF files."""
    files = _list_files(folder, ("*", "*/*"))
    return folder / choose_model(name, list_models(files), tag)[0] if tag or _has_only_gguf(files) else None


def find_cached(name: HubName) -> Path | None:
    """Returns an earlier download, without the network."""
    folder, files = _read_cache(name)
    if folder is None or not (name.tag or _has_only_gguf(files)):
        return None
    if len(matches := match_tag(list_models(files), name.tag)) != 1:
        return None
    parts = [folder / part for part in list_parts(matches[0])]
    return parts[0] if all(part.is_file() for part in parts) else None


def is_gguf_repository(name: HubName) -> bool:
    """Whether the cached list of its files has GGUF weights and no others."""
    return _has_only_gguf(_read_cache(name)[1])


def download(name: HubName) -> Path:
    """Downloads one model's parts and nothing else."""
    (folder, files), revision = _read_cache(name), name.revision
    if folder and len(match_tag(list_models(files), name.tag)) == 1:
        revision = folder.name  # moving on to a later commit would hide the other tags that are cached
    else:
        files = list_repo_files(name.repository, revision=revision)
    parts = choose_model(name.repository, list_models(files), name.tag)
    print(f"Downloading {parts[0]} from {name.repository}", file=sys.stderr, flush=True)
    patterns = list(map(glob.escape, parts))
    return Path(snapshot_download(name.repository, revision=revision, allow_patterns=patterns)) / parts[0]


def _read_cache(name: HubName) -> tuple[Path | None, list[str]]:
    """Returns the snapshot's folder and the repository's files. Without the client's list, those that are there."""
    folder = None
    try:
        folder = Path(
            snapshot_download(name.repository, revision=name.revision, allow_patterns=[], local_files_only=True)
        )
        return folder, [file.path for file in get_cached_repo_tree(name.repository, revision=name.revision)]
    except (OSError, ValueError, CachedRepoTreeNotFoundError):
        return folder, _list_files(folder, ["**/*"]) if folder else []


def _has_only_gguf(files: Sequence[str]) -> bool:
    """Such a repository often has a config.json too."""
    has_others = any(file.endswith((".safetensors", ".safetensors.index.json")) for file in files)
    return not has_others and bool(list_models(files))


def _list_files(folder: Path, patterns: Sequence[str]) -> list[str]:
    return [file.relative_to(folder).as_posix() for pattern in patterns for file in folder.glob(pattern)]
