"""A file keeps one end token of a generation_config.json that may list several. llama.cpp knows the others by name."""

from collections.abc import Mapping

_END_PIECES = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma's
    *("<|return|>", "<|call|>"),  # Harmony's
)


def find_end_tokens(pieces: Mapping[int, str]) -> list[int]:
    """Takes the control and user-defined tokens. In Harmony, <|end|> ends one message of a reply that goes on."""
    ends = {token: piece for token, piece in pieces.items() if piece in _END_PIECES}
    is_harmony = {"<|return|>", "<|call|>"} <= set(ends.values())
    return [token for token, piece in ends.items() if not (is_harmony and piece == "<|end|>")]
