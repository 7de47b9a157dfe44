"""Turns a reply's tokens into text as they come, and ends it at a stop string."""

import codecs
from collections.abc import Sequence

from outrider.params import SamplingParams
from outrider.reply_format import AllAnswer
from outrider.text.stops import StopMatch, StopMatcher
from outrider.text.tokenizer import Tokenizer

_MAX_START_TOKENS = 4


class Detokenizer:
    """It reads each token's bytes once. tokenizers' DecodeStream decodes a run of invalid bytes anew for each one."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        markers = params.reply_format.markers if params.reply_format else ()
        shown = markers if params.grammar is None else tokenizer.special_markers  # A grammar reads them all as text.
        self._hidden_markers = {token for text, token in tokenizer.special_markers.items() if text not in shown}
        self._skips_special = params.skip_special_tokens
        is_prompt_empty = len(prompt) <= _MAX_START_TOKENS and all(map(self._is_special, prompt))
        self._is_at_start = not params.reply_format.continues_text if params.reply_format else is_prompt_empty

    def hides(self, token: int) -> bool:
        return self._skips_special and self._is_special(token)

    def push(self, token: int) -> str:
        """Returns the characters that the token completes."""
        if self.hides(token):
            return ""
        piece = self._tokenizer.token_bytes(token)
        if self._is_at_start and piece:
            self._is_at_start = False
            # SentencePiece spells a text's first word with a space, which is no part of the text.
            if piece.startswith(b" ") and len(self._decode_alone(token)) < len(piece):
                piece = piece[1:]
        return self._utf8.decode(piece)

    def push_all(self, tokens: Sequence[int]) -> str:
        is_plain = self._hidden_markers.isdisjoint(tokens) and self._tokenizer.control_tokens.isdisjoint(tokens)
        if is_plain and not self._is_at_start:
            return self._utf8.decode(b"".join(map(self._tokenizer.token_bytes, tokens)))
        return "".join(map(self.push, tokens))

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)

    def _is_special(self, token: int) -> bool:
        return token in self._tokenizer.control_tokens or token in self._hidden_markers

    def _decode_alone(self, token: int) -> bytes:
        return self._tokenizer.decode([token], keep_control_tokens=True).encode()


class ReplyTextBuffer:
    """Holds back text that may begin a stop string. Its pieces join up to the same text wherever the steps fall.

    A stop string applies to the answer alone. One that holds a control token or a marker applies everywhere, and is
    matched against the text with its control tokens.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self.stop_string: str | None = None  # the one that has ended the reply
        self.has_stops = bool(params.stop_strings)
        self._includes_stop = params.include_stop_str_in_output
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, prompt, params)
        controls = tokenizer.stops_with_control_tokens(params) if params.stop_strings else []
        plain = set(params.stop_strings).difference(controls)
        self._plain_stops = StopMatcher(plain)
        self._control_stops = StopMatcher(controls)
        self._finder = params.reply_format.answer_finder() if plain and params.reply_format else AllAnswer()
        self._unsent: list[str] = []
        # These are offsets in the reply's text.
        self._num_sent = 0
        self._length = 0
        self._answer_end = 0
        self._exempt_end = 0  # A stop string that ends by here came before min_tokens.

    @property
    def is_stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int, *, may_stop: bool, is_end: bool = False) -> str:
        """Returns the text that is now certain to be in the reply. A token that adds none may complete a stop too."""
        if (is_end and not self._includes_stop) or self._detokenizer.hides(token):
            name = self._tokenizer.token_bytes(token).decode(errors="replace")
            match = self._control_stops.find(name, [self._length] * len(name), 0 if may_stop else len(name))
            return self._release("", match, is_last=False)
        text = self._detokenizer.push(token)
        end = self._length + len(text)
        if not may_stop:
            self._exempt_end = end
        match = self._control_stops.find(text, range(self._length, end), 0 if may_stop else len(text))
        return self._release(text, match, is_last=False)

    def push_all(self, tokens: Sequence[int]) -> str:
        """For a reply without stop strings, which holds nothing back. No token may be an end token."""
        return self._detokenizer.push_all(tokens)

    def finish(self) -> str:
        """Returns the rest of the reply. A stop string may yet be found in text that could have become a tool call."""
        return "" if self.is_stopped else self._release(self._detokenizer.finish(), None, is_last=True)

    def _release(self, text: str, control_match: StopMatch | None, *, is_last: bool) -> str:
        if text:
            self._unsent.append(text)
            self._length += len(text)
        answer_match = self._find_in_answer(text, is_last=is_last or control_match is not None)
        if matches := [match for match in (control_match, answer_match) if match]:
            first, last, self.stop_string = min(matches)
            # A hidden token's characters are placed at the end of the text, and take no room.
            return self._send_until(min(last + 1, self._length) if self._includes_stop else first)
        if is_last:
            return self._send_until(self._length)
        if self._includes_stop:  # The start of a stop string is in the reply, whatever follows it.
            return self._send_until(self._finder.num_settled)
        holds = (self._finder.num_settled, self._plain_stops.held_from, self._control_stops.held_from)
        return self._send_until(min(hold for hold in holds if hold is not None))

    def _find_in_answer(self, text: str, *, is_last: bool) -> StopMatch | None:
        for start, piece in self._finder.find_answer(text, is_last=is_last):
            if start > self._answer_end:
                self._plain_stops.forget()
            self._answer_end = start + len(piece)
            num_exempt = max(0, self._exempt_end - start)
            if match := self._plain_stops.find(piece, range(start, self._answer_end), num_exempt):
                return match
        if self._finder.num_settled > self._answer_end:  # A call has begun, and no stop string spans one.
            self._plain_stops.forget()
        return None

    def _send_until(self, end: int) -> str:
        if (count := end - self._num_sent) <= 0:
            return ""
        text = "".join(self._unsent)
        self._unsent, self._num_sent = [text[count:]], end
        return text[:count]
