"""Real chat templates and Mistral's vocabulary, and a way to make any tiny model say a given text."""

import json
import shutil

from transformers import AutoTokenizer

from outrider.sampling.sampler import Sampler
from tests import tiny
from tests.tools import installed

MISTRAL_V1, MISTRAL_V3 = "tokenizer.model.v1", "mistral_instruct_tokenizer_240323.model.v3"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CONTROLS = [
    *["<|eot|>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    *["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
]


def template_folder():
    return installed("data") / "trl" / "chat_templates"


def real_template(name):
    return (template_folder() / f"{name}.jinja").read_text(encoding="utf-8")


def mistral_vocabulary(name):
    return installed("data") / "mistral_common" / "data" / name


def write_marked_tokenizer(folder, *, special):
    """The tiny vocabulary, with real templates' control tokens, and markers that are special or not."""
    tiny.write_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, bos_token="<|start|>")
    tokenizer.add_tokens(CONTROLS, special_tokens=True)
    tokenizer.add_tokens(MARKERS, special_tokens=special)
    tokenizer.add_tokens(["<tool_response>", "</tool_response>"])
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def write_marked_model(folder, *, special):
    size = write_marked_tokenizer(folder, special=special)
    tiny.build_model(vocab_size=size, num_hidden_layers=1, max_position_embeddings=4096).save_pretrained(folder)
    return folder


def write_mistral_model(folder, vocabulary=MISTRAL_V3, **settings):
    """Its vocabulary is a tokenizer.model, with no tokenizer.json."""
    sizes = {"vocab_size": 32768, "num_hidden_layers": 1, "max_position_embeddings": 2048, "sliding_window": None}
    tiny.build_model("mistral", bos_token_id=1, eos_token_id=2, **sizes).save_pretrained(folder)
    shutil.copy(mistral_vocabulary(vocabulary), folder / "tokenizer.model")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def script(monkeypatch, tokens):
    """Every model now says these tokens, as far as its grammar lets it."""
    adjust = getattr(Sampler._adjust, "unscripted", Sampler._adjust)

    def scripted(sampler, logits, said, guessed):
        if (position := len(said) + len(guessed) - sampler.num_prompt_tokens) < len(tokens):
            logits = logits.copy()
            logits[tokens[position]] += 1000
        return adjust(sampler, logits, said, guessed)

    scripted.unscripted = adjust
    monkeypatch.setattr(Sampler, "_adjust", scripted)
