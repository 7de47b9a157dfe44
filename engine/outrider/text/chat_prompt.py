"""From messages to a prompt, through the model's chat template. Control tokens in the messages stay text."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

from transformers.utils import chat_template_utils

from outrider.errors import RequestError, check_unicode, first_line
from outrider.reply_format import LIST_CLOSE, LIST_OPEN, MARKERS, THINK_MARKERS
from outrider.text.long_text import encode_in_pieces
from outrider.text.media import MEDIA_PARTS, TEXT_ONLY
from outrider.text.template_marks import ControlTokenEscaper, can_mark, match_any
from outrider.text.template_words import parse_template_words

_WRITTEN_BY_THE_MODEL = ("content", "reasoning_content")  # in an assistant's message
_THINK_MARKER = "|".join(re.escape(marker) for pair in THINK_MARKERS for marker in pair)
_FINAL_MARKERS = re.compile(rf"(?:(?:{_THINK_MARKER})\s*)+\Z")
_FINAL_CHARACTERS = 64  # that hold any markers with which a template opens or closes the reasoning
_SAMPLE = "A sample of text."


@dataclass(frozen=True)
class PromptEnding:
    """The first two are transformers' options, of which at most one may be true."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reply_start: str = ""  # It follows the generation prompt, in place of any reasoning markers that end that.
    header: str = ""  # Harmony's, before `reply_start`. It is the server's own text, so its control tokens are real.


NEW_REPLY = PromptEnding()


class ChatTemplate:
    def __init__(self, hf_tokenizer: Any, source: str) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._source = source
        self._words = parse_template_words(source)
        # Phi-4-mini's markers are neither flagged as special nor in its template.
        listed = {*(getattr(hf_tokenizer, "chat_control_tokens", None) or ()), LIST_OPEN, LIST_CLOSE}
        controls = {
            token.content
            for token in hf_tokenizer.added_tokens_decoder.values()
            if token.special or token.content in listed or (token.content.strip() and token.content in self._words.text)
        }
        self._controls = match_any(controls)
        # An earlier reply holds the markers that the model wrote, and templates look for them there.
        self._controls_in_replies = match_any(controls.difference(MARKERS))

    def write(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        ending: PromptEnding,
    ) -> str:
        """Returns the prompt for `encode_marked`, with marks around the control tokens that must stay text."""
        self._check_variables(variables)
        escaper = ControlTokenEscaper(self._controls)
        text = self.render(
            [self._mark_message(message, escaper) for message in messages],
            escaper.mark(tools, "tools"),
            escaper.mark(variables, "chat_template_kwargs"),
            ending,
        )
        text = escaper.restore_marks(text) + ending.header
        if not ending.reply_start:
            return text
        markers = _FINAL_MARKERS.search(text, max(0, len(text) - _FINAL_CHARACTERS))
        reply_start = escaper.mark_text(ending.reply_start, self._controls_in_replies, "messages")
        return text[: markers.start() if markers else None] + reply_start

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        ending: PromptEnding = NEW_REPLY,
    ) -> str:
        written = list(map(_with_parts, messages)) if self._needs_parts else messages
        return self._apply(written, tools, variables, ending)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal models' templates write a message's content only if it is a list of parts."""
        message = {"role": "user", "content": _SAMPLE}
        for needs_parts, sample in (False, message), (True, _with_parts(message)):
            with suppress(RequestError):
                if _SAMPLE in self._apply([sample], (), {}, NEW_REPLY):
                    return needs_parts
        return False

    def _apply(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        ending: PromptEnding,
    ) -> str:
        try:
            return str(
                self._hf_tokenizer.apply_chat_template(
                    list(messages),
                    tools=list(tools) or None,
                    chat_template=self._source,
                    add_generation_prompt=ending.add_generation_prompt,
                    continue_final_message=ending.continue_final_message,
                    tokenize=False,
                    **variables,
                )
            )
        except Exception as error:  # A template is a program, and can raise anything.
            message = f"the chat template refused the messages: {first_line(error):.300}"
            raise RequestError(message, "messages") from error

    def _mark_message(self, message: Mapping[str, Any], escaper: ControlTokenEscaper) -> dict[str, Any]:
        fields = dict(message)
        for part in parts if isinstance(parts := fields.get("content"), list | tuple) else ():
            if isinstance(part, Mapping) and part.get("type") in MEDIA_PARTS:
                raise RequestError(f"messages has a part of type {part['type']!r}, but {TEXT_ONLY}", "messages")
        own = _WRITTEN_BY_THE_MODEL if fields.get("role") == "assistant" else ()
        said = {name: fields.pop(name) for name in own if isinstance(fields.get(name), str)}
        marked = {name: escaper.mark_text(text, self._controls_in_replies, "messages") for name, text in said.items()}
        return {**message, **escaper.mark(fields, "messages"), **marked}

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        if not variables:
            return
        # These would reach transformers as options, one of which is a template to run.
        reserved = {*inspect.signature(self._hf_tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        for name, value in variables.items():
            if name in reserved or (name not in self._words.variables and value is not False):  # False asks for nothing
                message = f"chat_template_kwargs has {name[:100]!r}, which this chat template does not take"
                raise RequestError(message, "chat_template_kwargs", "unsupported_parameter")


class _InPieces:
    """transformers' tokenizer, with an `encode` whose memory is bounded."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hf_tokenizer, name)

    def encode(self, text: str, *, add_special_tokens: Literal[False]) -> list[int]:
        return encode_plainly(self._hf_tokenizer, text)


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    text = message.get("content")
    return {**message, "content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def encode_marked(hf_tokenizer: Any, text: str) -> list[int]:
    check_unicode(text, "messages")
    if not can_mark():
        return encode_plainly(hf_tokenizer, text)
    try:
        return chat_template_utils.encode_marked_chat(_InPieces(hf_tokenizer), text)
    except ValueError as error:
        raise RequestError(f"a control token cannot be kept as text: {first_line(error)}", "messages") from error


def encode_plainly(hf_tokenizer: Any, text: str) -> list[int]:
    return encode_in_pieces(partial(hf_tokenizer.encode, add_special_tokens=False, verbose=False), text)
