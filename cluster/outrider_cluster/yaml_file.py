"""Reads a YAML file that may hold secrets: an error gives the line, and quotes no value."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from outrider.errors import StartupError, first_line


@dataclass(frozen=True)
class Entry:
    place: str  # the file and the line
    name: str  # as it was written, even if YAML would read a number
    value: Any


def read_entries(path: Path) -> list[Entry]:
    """The top level's entries, repeated names included, which a loaded mapping would hide."""
    try:
        loader = yaml.SafeLoader(path.read_bytes())  # as bytes, so that YAML's own rules pick the encoding
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must hold lines of the form 'key: value'")
        return [
            Entry(
                f"{path}, line {name.start_mark.line + 1}", str(name.value), loader.construct_object(value, deep=True)
            )
            for name, value in root.value
        ]
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r" '[^']{3,}'", "", error.problem or "")
        raise StartupError(f"{path}{line}: not valid YAML: {problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"{path} is not valid YAML in UTF-8 or UTF-16: {first_line(error)}") from error
