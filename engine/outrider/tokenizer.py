"""Text to token ids and back."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from outrider.errors import RequestError, StartupError, first_line

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise StartupError(f"{folder} has no tokenizer.json")
        try:
            self._hub: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._hub.backend_tokenizer
        except Exception as error:  # tokenizers raises bare Exceptions
            raise StartupError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from error
        self.eos_token_id: int | None = self._hub.eos_token_id
        self._added_tokens = set(self._backend.get_added_tokens_decoder())

    def encode(
        self,
        text: str,
    ) -> list[int]:
        _check_unicode(text, "prompt")
        return list(self._hub.encode(text, verbose=False))

    def encode_prediction(self, text: str) -> list[int]:
        _check_unicode(text, "prediction")
        return list(self._hub.encode(text, add_special_tokens=False, verbose=False))

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The prompt for the assistant's next turn. Control tokens inside the messages stay text."""
        if self._hub.chat_template is None:
            raise RequestError("this model has no chat template; send it a plain prompt", "messages")
        _check_unicode(json.dumps([dict(message) for message in messages], ensure_ascii=False), "messages")
        try:
            tokens = self._hub.apply_chat_template(
                list(messages),
                add_generation_prompt=True,
                return_dict=False,
                sanitize_control_tokens=True,
                tokenizer_kwargs={"verbose": False},
            )
        except (TemplateError, ValueError) as error:
            raise RequestError(f"the chat template refused the messages: {first_line(error)}", "messages") from error
        return list(tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=True))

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

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in str(self._backend.decoder)


def _check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{param} holds half of a surrogate pair, which is not valid Unicode", param) from error
