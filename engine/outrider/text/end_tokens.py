"""The tokens that end a reply. A GGUF file and an early generation_config.json list too few, or a wrong one."""

from collections.abc import Mapping

from outrider.reply_format import HARMONY_CALL, HARMONY_END, HARMONY_RETURN, is_harmony

_GEMMA_ENDS = ("<end_of_turn>", "<turn|>", "<|tool_response>")  # Gemma 4 writes the last one after its calls.


def complete_end_tokens(stated: frozenset[int], added: Mapping[str, int]) -> frozenset[int]:
    """`added` holds the vocabulary's added tokens, by their text."""
    if is_harmony(added):  # Its <|end|> ends one message, and a reply has several.
        return (stated | {added[HARMONY_RETURN], added[HARMONY_CALL]}) - {added[HARMONY_END]}
    return stated | {added[piece] for piece in _GEMMA_ENDS if piece in added}
