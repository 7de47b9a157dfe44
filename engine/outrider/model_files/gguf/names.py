"""What the names of GGUF files say: which are parts of one model, and which quantization each holds."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePath

from outrider.errors import StartupError

SUFFIX = ".gguf"
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TAG = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|BF16|FP?16|FP?32|(?:MX|NV)FP4\w*))(?=$|[-./])", re.I
)
# A vision encoder, calibration data, the attributes that macOS stores beside a file on another system's disk,
# or an MTP layer or a per-layer embedding that was converted apart from its model.
_NO_MODEL = re.compile(r"mmproj|(^|[/.])imatrix[^/.-]*\.gguf$|(^|/)\._|(^|/)(mtp|ple)-[^/]*$", re.IGNORECASE)


def list_parts(name: str) -> list[str]:
    """The names of all parts of the model that this file belongs to, in order."""
    if not (found := _PART.fullmatch(name)) or not 1 <= int(found[2]) <= int(found[3]):
        return [name]
    return [f"{found[1]}-{part:05}-of-{found[3]}{found[4]}" for part in range(1, int(found[3]) + 1)]


def model_stem(name: str) -> str:
    """A file's name without its part's number and its suffix."""
    if found := _PART.fullmatch(name):
        return found[1]
    return name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name


def find_tag(name: str) -> str:
    """The quantization that a file's path names, or else the file's own name."""
    tags = _TAG.findall(stem := model_stem(name))
    return str(tags[-1]).upper() if tags else PurePath(stem).name


def list_models(files: Iterable[str]) -> list[str]:
    """One file for each model among these paths. Of a model that is there both whole and split, the whole one."""
    models = (file for file in files if file.lower().endswith(SUFFIX) and not _NO_MODEL.search(file))
    ordered = sorted(models, key=lambda file: (_PART.fullmatch(file) is None, file), reverse=True)
    by_stem: dict[str, str] = {}
    for file in ordered:
        by_stem.setdefault(model_stem(file), file)
    return sorted(by_stem.values())


def match_tag(models: Collection[str], tag: str | None) -> list[str]:
    """A tag is a quantization or a file's name. Failing those, it is any whole words of a name."""
    if tag is None:
        return list(models)
    wanted = model_stem(tag).lower()
    words = re.compile(rf"(^|[-./]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
    return (
        [file for file in models if model_stem(file).lower() == wanted]
        or [file for file in models if wanted in (find_tag(file).lower(), PurePath(model_stem(file)).name.lower())]
        or [file for file in models if words.search(model_stem(file))]
    )


def choose_model(source: str, models: Collection[str], tag: str | None) -> list[str]:
    """Returns the parts of the one model that the tag names. `source` is the repository or the folder."""
    if len(matches := match_tag(models, tag)) == 1:
        return list_parts(matches[0])
    if tag and "mmproj" in tag.lower():
        raise StartupError(f"{source}:{tag} is an mmproj file, which encodes images or audio; give the model's own tag")
    if not models:
        raise StartupError(f"{source} has no GGUF file of a model, so it takes no tag")
    offered = matches or models
    tags = sorted(map(find_tag, offered))
    if len(set(tags)) < len(tags):
        tags = sorted(map(model_stem, offered))
    problem = f"has several GGUF files{f' for {tag}' if tag else ''}" if matches else f"has no GGUF file for {tag}"
    raise StartupError(f"{source} {problem}; give {source}:TAG with one of {', '.join(tags):.1000}")
