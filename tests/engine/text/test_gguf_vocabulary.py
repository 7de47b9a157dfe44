"""A vocabulary that was written to a GGUF file gives the ids that its own library gives."""

import io
import json
import random

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Regex, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend
from transformers import GemmaTokenizer, GPT2Tokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from outrider.model_files.gguf.model import open_gguf
from outrider.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.models.converted.cases import extract
from tests.gguf_files import convert, describe, read, write
from tests.vocabularies import MISTRAL_V1, mistral_vocabulary

PIECES = [
    *" \n\t/é1٣½日🙂",
    "  ",
    " " * 19,
    "\r\n",
    "e\u0301",
    "2345",
    "'S",
    "'ll",
    "the",
    "The",
    "HTTPServer",
    "--",
    ".",
]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=40)) for seed in range(100)]


@pytest.fixture(scope="module")
def write_vocabulary(target, tmp_path_factory):
    llama, converted = (describe(target), convert(target)), extract(tmp_path_factory.mktemp("converted"))

    def write_with(tokens, token_type, other=None, case=None, **keys):
        metadata, tensors = read(converted / f"{case}.gguf") if case else llama
        keys = {
            "tokens": tokens,
            "token_type": token_type,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "eot_token_id": ...,
        } | keys
        changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (other or {})
        rows = {"token_embd.weight": (np.zeros((len(tokens), 64), np.float16), Type.F16), "output.weight": ...}
        return write(tmp_path_factory.mktemp("vocabulary") / "model.gguf", metadata | changes, tensors | rows)

    return write_with


@pytest.fixture(scope="module")
def greedy_model():
    """Its merges cross the boundaries of words, so any difference in how text is split changes the ids."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": ["<a>", "<b>", "<c>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=900, show_progress=False, **options))
    content = json.loads(backend.to_str())["model"]
    return content["vocab"], list(map(tuple, content["merges"]))


def _original(name, vocab, merges):
    original = {"qwen2": Qwen2Tokenizer, "qwen35": Qwen3_5Tokenizer}.get(name, GPT2Tokenizer)(
        vocab, merges
    ).backend_tokenizer
    if name == "smollm":
        original.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), original.pre_tokenizer])
    elif name in ("llama-bpe", "tekken"):
        pattern = TikTokenConverter().pattern
        if name == "tekken":
            pattern = json.loads(mistral_vocabulary("tekken_240911.json").read_text())["config"]["pattern"]
        steps = pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
        original.pre_tokenizer, original.model.ignore_merges = pre_tokenizers.Sequence(list(steps)), True
    return original


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe", "tekken"])
def test_byte_level_text_is_split_as_the_original_splits_it(write_vocabulary, greedy_model, name):
    vocab, merges = greedy_model
    types = [3] * 3 + [1] * (len(vocab) - 3)
    tokenizer = Tokenizer(
        write_vocabulary(sorted(vocab, key=vocab.get), types, pre=name, merges=list(map(" ".join, merges)))
    )
    original, start = _original(name, vocab, merges), [1] * (name in ("llama-bpe", "tekken"))
    for text in TEXTS:
        expected = original.encode(text, add_special_tokens=False).ids
        assert tokenizer.encode(text) == start + expected
        assert tokenizer.decode(expected) == (text.replace("e\u0301", "é") if name.startswith("qwen") else text)


def test_sentencepiece_ids_are_those_of_its_library(write_vocabulary):
    original = SentencePieceProcessor(str(mistral_vocabulary(MISTRAL_V1)))
    ids = list(range(original.vocab_size()))
    types = [2, 3, 3, *(6 if original.is_byte(token) else 1 for token in ids[3:])]
    path = write_vocabulary(original.id_to_piece(ids), types, model="llama", scores=list(map(original.get_score, ids)))
    tokenizer = Tokenizer(path)
    for text in [*TEXTS, __doc__, "\U0002a6a5 has no token"]:
        assert tokenizer.encode(text) == original.encode(text, add_bos=True)
        assert tokenizer.decode(original.encode(text)) == text
    assert tokenizer.encode("a</s>b") == [*original.encode("a", add_bos=True, add_eos=True), *original.encode("b")]


def test_special_tokens_and_templates_come_from_the_file_and_go_into_its_export(write_vocabulary, target, tmp_path):
    tokens = [*describe(target)["tokenizer.ggml.tokens"], "<|eot_id|>", "<think>"]
    keys = {"bos_token_id": tiny.START, "eos_token_id": tiny.END, "add_bos_token": True}
    templates = {"tokenizer.chat_template.tool_use": "{{ bos_token }}tools{{ eos_token }}"}
    path = write_vocabulary(tokens, [1] * tiny.START + [3, 3, 3, 3, 4], templates, **keys)
    for name, content in open_gguf(path).build_companions().items():
        (tmp_path / name).write_bytes(content)
    messages = [{"role": "user", "content": "<|end|> stays text"}]
    for tokenizer in (Tokenizer(path), Tokenizer(tmp_path)):
        assert tokenizer.encode("a<think>") == [tiny.START, ord("a"), 264]
        assert tokenizer.control_tokens == {tiny.START, tiny.END, tiny.SECOND_END, 263}
        assert tokenizer.encode_chat(messages) == Tokenizer(target).encode_chat(messages)
        assert tokenizer.encode_chat(messages, [{"type": "function"}]) == [tiny.START, *b"tools", tiny.END]
    assert open_gguf(path).config["eos_token_id"] == [tiny.END, 263]


@pytest.mark.parametrize(
    ("template", "adds_bos", "count"),
    [("hi", True, 1), ("{{ bos_token }}hi", True, 1), ("<|start|>hi", True, 1), ("hi", False, 0)],
)
def test_a_chat_prompt_has_the_start_token_once_if_the_file_asks(write_vocabulary, target, template, adds_bos, count):
    tokens, types = (describe(target)[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    keys = {"bos_token_id": tiny.START, "eos_token_id": tiny.END, "add_bos_token": adds_bos}
    tokenizer = Tokenizer(write_vocabulary(tokens, types, {"tokenizer.chat_template": template}, **keys))
    assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == [tiny.START] * count + [*b"hi"]


def test_ollamas_filler_tokens_are_no_part_of_the_vocabulary(write_vocabulary, target):
    tokens, types = (describe(target)[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    keys = {"eos_token_id": tiny.END, "padding_token_id": len(tokens)}
    tokenizer = Tokenizer(write_vocabulary([*tokens, "[PAD0]", "[PAD1]"], [*types, 4, 4], **keys))
    assert tokenizer.vocabulary() == Tokenizer(target).vocabulary()


def test_end_tokens_that_are_not_marked_as_control_tokens_still_end_a_reply(write_vocabulary, target):
    tokens = [*describe(target)["tokenizer.ggml.tokens"], "<|im_end|>"]
    template = {"tokenizer.chat_template": "{{ 'hi' + eos_token }}"}
    path = write_vocabulary(tokens, [1] * tiny.START + [3, 3, 1, 4], template, eos_token_id=tiny.SECOND_END)
    assert open_gguf(path).config["eos_token_id"] == [tiny.SECOND_END, tiny.END, 263]
    assert (tokenizer := Tokenizer(path)).control_tokens == {tiny.START, tiny.END, tiny.SECOND_END, 263}
    assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == [*b"hi", tiny.SECOND_END]


def test_gemmas_sentencepiece_has_its_librarys_ids_and_pieces(write_vocabulary):
    runs, model = ["\n", "\n\n", *("\u2581" * count for count in range(2, 8))], io.BytesIO()
    options = {"add_dummy_prefix": False, "remove_extra_whitespaces": False, "normalization_rule_name": "identity"}
    options |= {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "user_defined_symbols": runs}
    SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=model, minloglevel=2, **options)
    original = SentencePieceProcessor(model_proto=model.getvalue())
    pieces = original.id_to_piece(ids := list(range(original.vocab_size())))
    types = [2, 3, 3, *(4 if pieces[token] in runs else 6 if original.is_byte(token) else 1 for token in ids[3:])]
    stored = [piece.replace("\u2581", " ") if piece in runs else piece for piece in pieces]  # as the converter does
    keys = {"scores": list(map(original.get_score, ids)), "add_space_prefix": False, "unknown_token_id": 0}
    tokenizer = Tokenizer(write_vocabulary(stored, types, case="gemma2", **keys))
    assert tokenizer.vocabulary() == dict(enumerate(pieces))
    for text in TEXTS:
        assert tokenizer.encode(text) == original.encode(text, add_bos=True)
        assert tokenizer.decode(original.encode(text)) == text


def test_gemma_4s_listed_merges_give_the_originals_ids(write_vocabulary):
    backend, controls = Backend(models.BPE()), ["<pad>", "<bos>", "<eos>", "<unk>", "<mask>"]
    first = [*controls, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=600, show_progress=False, special_tokens=first)
    backend.train_from_iterator((text.replace(" ", "\u2581") for text in TEXTS), trainer)
    vocab, merges = (json.loads(backend.to_str())["model"][key] for key in ("vocab", "merges"))
    types = [3] * 5 + [6] * 256 + [1] * (len(vocab) - len(first))
    keys = {"model": "gemma4", "merges": list(map(" ".join, merges)), "add_bos_token": False}
    tokenizer = Tokenizer(write_vocabulary(sorted(vocab, key=vocab.get), types, **keys))
    original = GemmaTokenizer(vocab, list(map(tuple, merges))).backend_tokenizer
    for text in [*TEXTS, "\U0002a6a5 has no token"]:
        assert tokenizer.encode(text) == [1, *(expected := original.encode(text, add_special_tokens=False).ids)]
        assert tokenizer.decode(expected) == text


def test_phi_3s_control_tokens_swallow_the_white_space_after_them(write_vocabulary):
    tokens = ["<unk>", "<s>", "<|end|>", "\u2581", "a", "\n"]
    keys = {"scores": [0.0] * 6, "unknown_token_id": 0}
    tokenizer = Tokenizer(write_vocabulary(tokens, [2, 3, 3, 1, 1, 1], case="phi4", **keys))
    assert tokenizer.encode("<|end|>\na<s>\na") == [1, 2, 3, 4, 1, 3, 5, 4]


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|end|>", "<|endoftext|>"], ["<|user|>"]),
        (["<end_of_turn>", "<eos>"], ["<start_of_turn>"]),
        (["<turn|>", "<|tool_response>"], ["<|turn>", "<tool_call|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
    ],
)
def test_each_familys_end_of_turn_ends_a_reply(write_vocabulary, ends, others):
    tokens = ["a", "<s>", "</s>", *ends, *others]
    assert open_gguf(write_vocabulary(tokens, [1] + [3] * (len(tokens) - 1))).config["eos_token_id"] == [2, 3, 4]
