"""Compiles grammars against one vocabulary. Any thread may: llguidance lets go of the interpreter lock meanwhile."""

from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from outrider.errors import RequestError
from outrider.sampling.grammar.lark import json_value
from outrider.text.tokenizer import Tokenizer

# An optional property takes four items in a row of the parser, and a string under several patterns needs the fuel.
# Verbose errors would quote the reply.
_LIMITS = LLParserLimits(max_items_in_row=6000, step_max_items=200_000, step_lexer_fuel=1_000_000, verbose_errors=False)


class _Vocabulary:
    """The vocabulary in llguidance's form. Its own loader would take <tool_call> and <think> for control tokens."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> None:
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = sorted(token for token in tokenizer.control_tokens | end_tokens if token < size)
        self.eos_token_id = min(end_tokens)
        self._encode = tokenizer.continuation_encoder()
        self._byte_tokens = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: str) -> list[int]:
        tokens = self._encode(text)
        if b"".join(self.tokens[token] for token in tokens) == text.encode():
            return tokens
        return [self._byte_tokens[byte] for byte in text.encode()]  # the tokenizer normalised the text


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        if not end_tokens:
            raise RequestError("a grammar needs a model with an end token", "grammar")
        vocabulary = TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, end_tokens))
        self._vocabulary = LLTokenizer(vocabulary, eos_token=sorted(end_tokens))

    def compile(self, grammar: str | Mapping[str, Any], prepare_grammar: Callable[[str], str]) -> LLMatcher:
        try:
            text = grammar if isinstance(grammar, str) else f"start: {json_value(grammar)}"
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"the schema is not JSON: {error}", "grammar") from error
        matcher = LLMatcher(self._vocabulary, prepare_grammar(text), log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the slowest mask, and it finds a grammar that nothing satisfies
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
            reason = "no text satisfies it" if reason.startswith("NoExtension") else reason
            raise RequestError(f"the grammar cannot be compiled: {reason:.300}", "grammar")
        return matcher
