"""Sets the control tokens in a request's strings apart from those that the chat template writes."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import groupby
from os.path import commonprefix
from typing import Any

import transformers
from transformers.utils import chat_template_utils

from outrider.errors import RequestError

_MAX_CONTROL_TOKENS = 8192  # Each is encoded by itself, in about 70 microseconds, while other prompts wait.


class ControlTokenEscaper:
    """Sets the control tokens in one request's strings apart from those that the template will write."""

    def __init__(self, controls: re.Pattern[str]) -> None:
        self._controls = controls
        self._room = _MAX_CONTROL_TOKENS

    def mark(self, content: Any, param: str) -> Any:
        if isinstance(content, str):
            return self.mark_text(content, self._controls, param)
        if isinstance(content, Mapping):
            # Only values can be marked, since a template looks its fields up by name.
            if found := self._controls.search("\n".join(map(str, content))):
                raise RequestError(f"{param} has the control token {found[0]} in the name of a field", param)
            return {name: self.mark(value, param) for name, value in content.items()}
        if isinstance(content, list | tuple):
            return [self.mark(item, param) for item in content]
        if callable(getattr(content, "model_dump", None)):  # transformers opens the openai SDK's objects too.
            return self.mark(content.model_dump(), param)
        return content

    def mark_text(self, text: str, controls: re.Pattern[str], param: str) -> str:
        for found in controls.finditer(text):
            if not can_mark():
                cause = f"transformers {transformers.__version__} has no sanitize_control_tokens to keep it as text"
                raise RequestError(f"{param} has the control token {found[0]}, and {cause}; install 5.27", param)
            self._room -= 1
            if self._room < 0:
                raise RequestError(
                    f"{param} spells out more than the limit of {_MAX_CONTROL_TOKENS} control tokens", param
                )
        return str(chat_template_utils.mark_control_tokens(text, controls)) if can_mark() else text

    def restore_marks(self, prompt: str) -> str:
        """SmolLM3's template prints each tool as a Python object, which spells the marks as escapes."""
        if self._room == _MAX_CONTROL_TOKENS:
            return prompt
        return _escaped_marks(self._controls).sub(
            lambda found: str(chat_template_utils.mark_control_tokens(found[1], self._controls)), prompt
        )


def match_any(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the words. Shared prefixes are tried once, since a vocabulary may have a thousand."""

    def spell(endings: list[str]) -> str:
        shared = commonprefix(endings)  # noqa: RUF071 (they are not paths)
        rests = [ending[len(shared) :] for ending in endings]
        branches = [spell(list(group)) for first, group in groupby(rests, lambda rest: rest[:1]) if first]
        return re.escape(shared) + (f"(?:{'|'.join(branches)}){'?' * ('' in rests)}" if branches else "")

    return re.compile(spell(sorted(set(words) - {""})) or "(?!)")


def can_mark() -> bool:
    return hasattr(chat_template_utils, "encode_marked_chat")


@cache
def _escaped_marks(controls: re.Pattern[str]) -> re.Pattern[str]:
    """Matches a control token between marks that `repr` or JSON has turned into escapes."""
    marks = str(chat_template_utils.mark_control_tokens(" ", re.compile(" "))).split(" ")
    start, end = (match_any([ascii(mark)[1:-1], json.dumps(mark)[1:-1]]).pattern for mark in marks)
    return re.compile(f"{start}({controls.pattern}){end}")
