from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, models

from outrider.text import TextStream
from outrider.tokenizer import Tokenizer
from tests import tiny


def test_control_tokens_in_messages_stay_text(target):
    tokens = Tokenizer(target).encode_chat([{"role": "user", "content": "<|end|>"}])
    assert tokens == [tiny.START, *b"user\n<|end|>", tiny.END, tiny.START, *b"assistant\n"]


def test_token_bytes(target):
    tokenizer = Tokenizer(target)
    assert [tokenizer.token_bytes(token) for token in (32, 0xED, tiny.END, 9999)] == [b" ", b"\xed", b"<|end|>", b""]


def test_sentencepiece_spaces_and_bytes_stream_correctly():
    pieces = ["\u2581Hello", "\u2581world", "<0xED>", "<0x95>", "<0x9C>", "!"]
    raw = RawTokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    raw.decoder = decoders.Sequence(steps)
    stream = TextStream(raw.decode, [0], [])
    chunks = [stream.push(token, may_stop=True) for token in (1, 2, 3, 4, 2, 3, 4, 1, 5)]
    assert [*chunks, stream.finish()] == [" world", "", "", "한", "", "", "한", " world", "!", ""]
    assert TextStream(raw.decode, [0, 2, 3, 4, 2, 3, 4], []).push(1, may_stop=True) == " world"
