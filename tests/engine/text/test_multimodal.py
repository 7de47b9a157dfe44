"""The tokenizer of a multimodal checkpoint, and templates that treat their input in unusual ways."""

import json

import pytest
from transformers import AutoTokenizer

from outrider import RequestError, StartupError
from outrider.text.tokenizer import Tokenizer
from tests import tiny

PARTS = "{% for m in messages %}<|start|>{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>{% endfor %}"


@pytest.fixture
def folder(tmp_path):
    """As Gemma 3's: the decoder's settings are nested, and the end token is not the one that ends a turn."""
    tiny.write_tokenizer(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<end_of_turn>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": {"hidden_size": 64}}))
    return tmp_path


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_the_processors_template_gets_its_content_as_parts(folder, name):
    (folder / name).write_text(json.dumps({"chat_template": PARTS}))
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode_chat([{"role": "user", "content": "a<|end|>"}]) == [tiny.START, *b"a<|end|>", tiny.END]
    assert tokenizer.find_end_tokens(frozenset()) == {tiny.END, tokenizer.find_token("<end_of_turn>")}
    with pytest.raises(RequestError, match=r"'image', but .* text decoder"):
        tokenizer.encode_chat([{"role": "user", "content": [{"type": "image"}]}])
    (folder / name).write_text('{"chat_template": 1}')
    with pytest.raises(StartupError, match=f"{name}: chat_template must be a string"):
        Tokenizer(folder)


@pytest.mark.parametrize("spell", ["string", "tojson(ensure_ascii=true)"])
def test_control_tokens_stay_text_in_a_tool_that_is_printed_with_escapes(folder, spell):
    """SmolLM3's template does the first."""
    tokenizer = Tokenizer(folder, f"{{{{ tools[0] | {spell} }}}}")
    tokens = tokenizer.encode_chat([{"role": "user", "content": ""}], [{"a": "<|end|>"}])
    assert bytes(tokens).replace(b"'", b'"') == b'{"a": "<|end|>"}'
