"""Loads transformers' tokenizer from a model's folder or from a GGUF file."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from outrider.errors import StartupError, first_line
from outrider.model_files.gguf.model import is_gguf, open_gguf
from outrider.model_files.json_files import read_json
from outrider.model_files.layout import PROCESSOR_FILES, check_companions

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model*", "tekken.json", "tiktoken.model")


def load_hf_tokenizer(model: Path) -> tuple[Any, Any]:
    """Returns transformers' tokenizer, and that of the tokenizers library inside it."""
    if not is_gguf(model) and not any(file.is_file() for name in _VOCABULARY_FILES for file in model.glob(name)):
        raise StartupError(f"{model} has no tokenizer.json")
    try:
        if is_gguf(model):
            tokenizer: Any = _GgufTokenizer(model)
        else:  # Where mistral-common is installed, transformers would prefer its class, which has no chat template.
            tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False, mistral_format=False)
        return tokenizer, tokenizer.backend_tokenizer
    except StartupError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        if not is_gguf(model):
            check_companions(model, thoroughly=True)  # It names the file, if one is damaged.
        raise StartupError(f"cannot load the tokenizer in {model}: {first_line(error)}") from error


def read_processor_template(model: Path) -> str | None:
    """A multimodal model may keep its chat template with its processor, where transformers' tokenizer does not look."""
    for file in filter(Path.is_file, (model / name for name in PROCESSOR_FILES)):
        if (template := read_json(file).get("chat_template")) is not None:
            if not isinstance(template, str):
                raise StartupError(f"{file}: chat_template must be a string")
            return template
    return None


class _GgufTokenizer(TokenizersBackend):
    """Passing `tokenizer_object` to the base class would copy the vocabulary, which takes as long as building it."""

    def __init__(self, path: Path) -> None:
        vocabulary = open_gguf(path).vocabulary
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(vocabulary.build_tokenizer()))
        super().__init__(**vocabulary.build_settings())  # type: ignore[no-untyped-call]
