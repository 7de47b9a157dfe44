"""Tokenises a long text in pieces. In one call, a tokenizer takes over 100 bytes of memory for each character."""

import re
from collections.abc import Callable

_PIECE, _CONTEXT = 32_768, 512  # in characters
WORD_END = re.compile(r"(?<=\w)\W")


def encode_in_pieces(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """The same as `encode(text)`, which must add no special tokens.

    A cut is made only at the end of a word, and only where the text after it changes no token before it.
    """
    tokens: list[int] = []
    start, num_known, position = 0, 0, 2 * _PIECE
    while found := WORD_END.search(text, position):
        cut = found.start()
        before = encode(text[cut - _CONTEXT : cut])
        around = encode(text[cut - _CONTEXT : cut + _CONTEXT])
        if around[: len(before)] != before:
            position = cut + _CONTEXT
            continue
        piece = encode(text[start:cut])
        # The last token of a long run depends on where the run began, so that cut is checked with all of the piece.
        if piece[-1:] != before[-1:] and encode(text[start : cut + _CONTEXT]) != piece + around[len(before) :]:
            position = cut + (cut - start)
            continue
        tokens += piece[num_known:]
        # The next piece begins with known text, since tokenizers treat the start of a text apart.
        start, num_known, position = cut - _CONTEXT, len(before), cut + _PIECE
    return tokens + encode(text[start:])[num_known:]
