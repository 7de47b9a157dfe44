"""Text to token ids and back."""

import copy
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import Environment
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from outrider.errors import RequestError, StartupError, first_line

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_NEVER_MERGED = "\x02"


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise StartupError(f"{folder} has no tokenizer.json")
        try:
            self._hub: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._hub.backend_tokenizer
        except Exception as error:  # tokenizers raises bare Exceptions
            raise StartupError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from error
        self.eos_token_id: int | None = self._hub.eos_token_id
        self._added_tokens = self._backend.get_added_tokens_decoder()
        self.control_tokens = frozenset(token for token, added in self._added_tokens.items() if added.special)
        self._hub.chat_template = chat_template or self._hub.chat_template

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        _check_unicode(text, "prompt")
        return list(self._hub.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_prediction(self, text: str) -> list[int]:
        _check_unicode(text, "prediction")
        return list(self._hub.encode(text, add_special_tokens=False, verbose=False))

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn. Control tokens inside the arguments stay text."""
        if self._hub.chat_template is None:
            raise RequestError("this model has no chat template; send it a plain prompt", "messages")
        _check_unicode(json.dumps([dict(message) for message in messages], ensure_ascii=False), "messages")
        self._refuse_control_tokens_in_keys(messages, "messages")
        self._refuse_control_tokens_in_keys(tools, "tools")
        self._refuse_control_tokens_in_keys(variables, "chat_template_kwargs")
        self._check_variables(variables or {}, with_tools=bool(tools))
        try:
            tokens = self._hub.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=True,
                return_dict=False,
                sanitize_control_tokens=True,
                tokenizer_kwargs={"verbose": False},
                **variables or {},
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the chat template refused the messages: {first_line(error)}", "messages") from error
        return list(tokens)

    def chat_template(self, *, with_tools: bool = False) -> str:
        """Its source, or nothing. A model may have a second one for requests with tools."""
        try:
            return str(self._hub.get_chat_template(None, [] if with_tools else None))
        except ValueError:
            return ""

    def continuation_encoder(self) -> Callable[[str], list[int]]:
        """Encodes text from the middle of a reply: with no leading space or control token. Any thread may call it."""
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        backend.no_truncation()
        backend.no_padding()
        num_leading = len(backend.encode(_NEVER_MERGED, add_special_tokens=False))
        return lambda text: list(backend.encode(_NEVER_MERGED + text, add_special_tokens=False).ids[num_leading:])

    def decode(self, tokens: Sequence[int], *, keep_control_tokens: bool = False) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=not keep_control_tokens))

    def token_bytes(self, token: int) -> bytes:
        """A token's own bytes, which may be part of a character. Empty for a padding row of the embedding."""
        piece: str = self._backend.id_to_token(token) or ""
        if token in self._added_tokens:
            return piece.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("\u2581", " ").encode()

    def vocabulary(self) -> dict[int, str]:
        return {token: piece for piece, token in self._backend.get_vocab().items()}

    def _check_variables(self, variables: Mapping[str, Any], *, with_tools: bool) -> None:
        if not variables:
            return
        # These would reach transformers as options, one of which is a template to run.
        reserved = {*inspect.signature(self._hub.apply_chat_template).parameters, "messages", "conversations"}
        known = {
            text for _, kind, text in Environment().lex(self.chat_template(with_tools=with_tools)) if kind == "name"
        }
        for name, value in variables.items():
            if name in reserved or (name not in known and value is not False):  # False asks for nothing
                message = f"chat_template_kwargs has {name!r:.100}, which this chat template does not take"
                raise RequestError(message, "chat_template_kwargs", "unsupported_parameter")

    def _refuse_control_tokens_in_keys(self, content: object, param: str) -> None:
        """transformers keeps them text in values, but not in keys."""
        if isinstance(content, Mapping):
            if found := self._marker_pattern.search("\n".join(map(str, content))):
                raise RequestError(f"{param} has the control token {found[0]} in the name of a field", param)
            content = list(content.values())
        for item in content if isinstance(content, list | tuple) else ():
            self._refuse_control_tokens_in_keys(item, param)

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        template, added = self.chat_template(with_tools=True), self._added_tokens.values()
        markers = [token.content for token in added if token.special or token.content in template]
        return re.compile("|".join(re.escape(marker) for marker in markers if marker.strip()) or "(?!)")

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in str(self._backend.decoder)


def _check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{param} holds half of a surrogate pair, which is not valid Unicode", param) from error
