"""A long text gets the tokens that one call would give it, from calls that are all short."""

import random
import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from outrider.text import long_text

WORDS = ["the", "don't", "1234567", "서울", "😀", "  ", "\n\n", ".", "<|end|>", "a" * 40, "--", " ", " ", " "]
SPLITTERS = {
    "byte level": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "sentencepiece": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
}


@pytest.mark.parametrize("splitter", SPLITTERS)
def test_pieces_give_the_tokens_of_the_whole(monkeypatch, splitter):
    monkeypatch.setattr(long_text, "_PIECE", 1024)
    rng = random.Random(0)
    text = "".join(rng.choices(WORDS, k=10_000))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = SPLITTERS[splitter]
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<|end|>"], show_progress=False)
    tokenizer.train_from_iterator([text[start : start + 200] for start in range(0, 20_000, 200)], trainer)
    lengths = []

    def encode(piece):
        lengths.append(len(piece))
        return tokenizer.encode(piece).ids

    assert long_text.encode_in_pieces(encode, text) == tokenizer.encode(text).ids
    assert max(lengths) < len(text) / 5


def test_long_runs_in_a_row_are_encoded_one_at_a_time(monkeypatch):
    monkeypatch.setattr(long_text, "_PIECE", 1024)
    text, lengths = ("a" * 3001 + " ") * 8, []

    def encode(piece):
        """A run's last token depends on whether its length is odd."""
        lengths.append(len(piece))
        return re.findall("aa?| ", piece)

    assert long_text.encode_in_pieces(encode, text) == re.findall("aa?| ", text)
    assert max(lengths) < 2 * 3001
