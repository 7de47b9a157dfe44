"""Turns a model's name into a local path. A launcher calls it early, so it imports neither torch nor transformers.

The one exception is before it downloads the weights of a model that has no family, which it must trace.
"""

import glob
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from huggingface_hub import constants, errors, snapshot_download

from outrider.errors import StartupError, first_line
from outrider.model_files import layout
from outrider.model_files.gguf.model import is_gguf, open_gguf
from outrider.model_files.gguf.names import find_tag
from outrider.model_files.json_files import read_json
from outrider.model_files.layout import CONFIG, weight_files
from outrider.models.families.base import has_family
from outrider.models.gguf import hub as gguf_hub
from outrider.models.head_layout import check_head_support, is_head, to_original_layout
from outrider.models.model_names import HubName, find_path, split_local_tag, split_revision, strip_host
from outrider.models.support import check_plain_attention, check_support

_warn_once = cache(logging.getLogger(__name__).warning)  # a process looks for one model many times


def fetch_model(name: str | Path, *, complete_cache: bool = False) -> Path:
    """The folder of a supported checkpoint, or the first part of a GGUF model.

    It is downloaded with a progress bar unless what is on disk can serve.
    `complete_cache` also fetches the files that a cached copy can serve without.
    """
    name = str(name)
    if is_gguf(folder := _locate(name, with_weights=True, complete=complete_cache)):
        return folder
    layout.check_weights(folder, name)
    if leftovers := layout.find_leftovers(folder):
        loaded = layout.shard_index(folder) or weight_files(folder)[0]
        ignored = ", ".join(file.name for file in leftovers)
        _warn_once("%s: the weights of %s are used, and not those of %.200s", name, loaded.name, ignored)
    return folder


def fetch_tokenizer(name: str | Path) -> Path:
    """A folder with all of a model but its weights. A GGUF model comes whole."""
    return _locate(str(name), with_weights=False)


def require_family(name: str | Path, feature: str) -> None:
    """Refuses a feature that transformers' modules do not have here, before any safetensors are downloaded."""
    if is_gguf(folder := fetch_tokenizer(name)) or has_family(config := read_json(folder / CONFIG)) or is_head(config):
        return
    kind = config["model_type"]
    raise StartupError(f"{name} is a {kind} model, which runs through transformers' modules, without {feature}")


def use_download_dir(folder: Path | None) -> None:
    """Makes the folder the hub's cache, for this process and those that it starts. None changes nothing."""
    if folder:
        os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE = str(folder)


def name_source(model: Path) -> str:
    """The hub name of a model in the hub's cache, and the path of any other."""
    for folder in model.parents if is_gguf(model) else [model]:
        kind, _, repository = folder.parent.parent.name.partition("--")
        if (kind, folder.parent.name) == ("models", "snapshots"):
            tag = f":{find_tag(model.relative_to(folder).as_posix())}" if is_gguf(model) else ""
            return repository.replace("--", "/") + tag
    return str(model)


class _Snapshot:
    """One commit of a repository in the hub's cache, so that a push between two downloads cannot mix two models."""

    def __init__(self, name: str, folder: Path) -> None:
        self._repository = split_revision(name)[0]
        self._folder = folder

    def fetch(self, patterns: Sequence[str]) -> None:
        _call_hub(self._repository, self._folder.name, patterns)

    def find_missing(self, patterns: Sequence[str]) -> list[str]:
        """Checks against the hub client's cached list of files, without the network. With no list, none is missing."""
        return [pattern for pattern in dict.fromkeys(patterns) if self._lacks(pattern)]

    def _lacks(self, pattern: str) -> bool:
        try:
            _call_hub(self._repository, self._folder.name, [pattern], local_files_only=True)
        except errors.LocalEntryNotFoundError:
            return True
        return False


def _locate(name: str, *, with_weights: bool, complete: bool = False) -> Path:
    hub_name = HubName.parse(name)
    path = (
        _find_local(name)
        or gguf_hub.find_cached(hub_name)
        or _find_cached(strip_host(name), with_weights=with_weights, complete=complete)
        or _download(strip_host(name), hub_name, with_weights=with_weights)
    )
    return path if path.is_dir() else open_gguf(path).parts[0]


def _find_local(name: str) -> Path | None:
    name, tag = split_local_tag(name)
    if (folder := find_path(name)) is None or not folder.is_dir():
        return folder
    if not os.access(folder, os.X_OK):
        raise StartupError(f"cannot read {name}: Permission denied")
    if file := gguf_hub.find_in_folder(folder, name, tag):
        return file
    _check_metadata(folder, name)
    return folder


def _find_cached(name: str, *, with_weights: bool, complete: bool = False) -> Path | None:
    """Returns an earlier download. Using it keeps a warm start off the network, and the weights from changing."""
    try:
        folder = _call_hub(*split_revision(name), [], local_files_only=True)
    except (OSError, ValueError):
        return None
    if not (folder / CONFIG).is_file():
        return None
    config = read_json(folder / CONFIG)
    # Some of Mistral's repositories have no other tokenizer file than tekken.json.
    if not (is_head(config) or any((folder / file).is_file() for file in (layout.TOKENIZER_CONFIG, "tekken.json"))):
        return None
    snapshot, entry = _Snapshot(name, folder), layout.named_weights(folder)
    has_weights = (not entry or entry.is_file()) and all(file.is_file() for file in weight_files(folder))
    # Weights are fetched last. Without them, only the client's list of files can tell that all the rest is there.
    if not has_weights and (with_weights or not snapshot.find_missing(["*.safetensors"])):
        return None

    essential, wanted = [*layout.ESSENTIAL_FILES], [*layout.ALWAYS_READ, *layout.QUANTIZATION_FILES]
    if not (folder / layout.TOKENIZER).is_file():
        essential += layout.USUAL_VOCABULARIES
        wanted += [*layout.USUAL_VOCABULARIES, *layout.RARE_VOCABULARIES]
    if "text_config" in config:
        wanted += layout.PROCESSOR_FILES
    if with_weights and not entry:
        wanted += [layout.SINGLE_FILE, *layout.name_mtp_files(folder)]
    if missing := snapshot.find_missing(wanted):
        situation = f"the cached copy of {name} lacks {', '.join(missing)}"
        if complete or set(missing) & set(essential):
            with explaining_errors(name, situation):
                snapshot.fetch(missing)
        else:  # A server with no route to the hub must start, and must not wait to find that out.
            _warn_once("%s, which transformers would use; run `outrider fetch %s`", situation, name)
    _check_metadata(folder, name)
    return folder


def _download(name: str, hub_name: HubName, *, with_weights: bool) -> Path:
    with explaining_errors(name, f"{name} is not a folder"):
        if hub_name.tag:
            return gguf_hub.download(hub_name)
        patterns = [*layout.USUAL_FILES, *layout.QUANTIZATION_FILES, layout.SHARD_INDEX, layout.ADAPTER_CONFIG]
        folder = _call_hub(*split_revision(name), patterns)
        if gguf_hub.is_gguf_repository(hub_name):
            return gguf_hub.download(hub_name)
        snapshot = _Snapshot(name, folder)
        if not (folder / layout.TOKENIZER).is_file():
            snapshot.fetch(layout.RARE_VOCABULARIES)
        _check_metadata(folder, name)
        if with_weights:
            _check_architecture(folder)  # before gigabytes are fetched
            print(f"Downloading {name}", file=sys.stderr, flush=True)  # the hub's bars do not name it
            # Only once that first file has been asked for is it known whether an index counts.
            snapshot.fetch(_as_patterns(folder, [layout.named_weights(folder) or folder / layout.SINGLE_FILE]))
            snapshot.fetch([*_as_patterns(folder, weight_files(folder)), *layout.name_mtp_files(folder)])
            if not any(file.exists() for file in weight_files(folder)):
                snapshot.fetch([layout.AUTOGPTQ_FILE])
    return folder


@contextmanager
def explaining_errors(name: str, situation: str) -> Iterator[None]:
    try:
        yield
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
            f"{situation}, and downloading it failed: {cause}; check the name, the network and HF_TOKEN"
        ) from error


def _call_hub(
    repository: str, revision: str | None, patterns: Sequence[str], *, local_files_only: bool = False
) -> Path:
    patterns = [CONFIG, *patterns]  # the client warns if nothing matches
    return Path(
        snapshot_download(repository, revision=revision, allow_patterns=patterns, local_files_only=local_files_only)
    )


def _as_patterns(folder: Path, files: Sequence[Path]) -> list[str]:
    return [glob.escape(file.relative_to(folder).as_posix()) for file in files]


def _check_metadata(folder: Path, name: str) -> None:
    if not os.path.lexists(folder / CONFIG):
        layout.refuse_adapter(folder, name)
        raise StartupError(f"{name} has no {CONFIG}, so it is not a model in transformers' format")
    if is_head(config := read_json(folder / CONFIG)):
        return
    if not has_family(config):
        check_plain_attention(folder, config, name)
    layout.check_companions(folder)


def _check_architecture(folder: Path) -> None:
    if is_head(config := read_json(folder / CONFIG)):
        check_head_support(folder, to_original_layout(folder))
    elif has_family(config):
        check_support(folder, config)
    else:
        from outrider.models.config_reader import read_config

        read_config(folder)
