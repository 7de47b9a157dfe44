"""Turns a reply's tokens into text as they come, and ends it at a stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"  # what the bytes of an unfinished character decode to
_CONTEXT_TOKENS = 4


class TextStream:
    """The pieces that it returns join up to the same text wherever the steps fall."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode = decode
        self._stops = stops
        self._longest_stop = max(map(len, stops), default=0)
        self.is_stopped = False
        # A token's text can depend on the one before (a leading space), so some stay in the window as context.
        # It must start and end between characters, each of which may be four tokens.
        contexts = (list(prompt[-size:]) for size in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4))
        self._window = next((context for context in contexts if not decode(context).endswith(_INCOMPLETE)), [])
        self._num_context = len(self._window)
        self._num_decoded = len(decode(self._window))  # characters of the window's text already passed on
        self._held = ""  # text that may be the start of a stop string

    def push(self, token: int, *, may_stop: bool) -> str:
        """The text that is now certain to be in the reply."""
        self._window.append(token)
        text = self._decode(self._window)
        complete = text.rstrip(_INCOMPLETE)
        new = complete[self._num_decoded :]
        self._num_decoded += len(new)
        if new and complete == text:
            self._window = self._window[self._num_context :]
            self._num_context = len(self._window)
            self._num_decoded = len(self._decode(self._window))
        return self._release(new, may_stop)

    def finish(self) -> str:
        """The rest of a reply that no stop string ended."""
        return "" if self.is_stopped else self._held + self._decode(self._window)[self._num_decoded :]

    def _release(self, new: str, may_stop: bool) -> str:
        text = self._held + new
        if may_stop:
            # Only a match that this token completes counts: earlier ones came before min_tokens.
            starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
            if found := [start for start in starts if start >= 0]:
                self.is_stopped = True
                return text[: min(found)]
        candidates = range(max(0, len(text) - self._longest_stop + 1), len(text))
        cut = next((at for at in candidates if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]
