"""How each byte-level BPE vocabulary splits text into words. A GGUF file holds only a name for that."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignore_merges: bool = False  # whether a word that is a token is taken whole
    adds_bos: bool = False  # where the file does not say
    is_nfc: bool = False


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(number: str, letters: str = r"\p{L}") -> tuple[str]:
    return ("|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", number, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _SPACES]),)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return ("|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES]),)


# By tokenizer.ggml.pre. Each follows the tokenizer.json that it is named after, where llama.cpp approximates that.
PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "phi-2", "granite-docling"), PreTokenizer((_GPT2,))),
    **dict.fromkeys(("smollm", "refact", "starcoder"), PreTokenizer((_DIGIT, _GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), PreTokenizer(_by_letters(_THREE_DIGITS), True, True)),
    "smaug-bpe": PreTokenizer(_by_letters(_THREE_DIGITS), True),  # SmolLM3's
    "dbrx": PreTokenizer(_by_letters(_THREE_DIGITS)),  # Granite 4's and Phi-4's
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer(_by_letters(_DIGIT), is_nfc=True)),
    "qwen35": PreTokenizer(_by_letters(_DIGIT, r"\p{L}\p{M}"), is_nfc=True),
    **dict.fromkeys(("tekken", "pixtral"), PreTokenizer(_by_case(_DIGIT), True, True)),
    "gpt-4o": PreTokenizer(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")),
}
