"""Reads a reply in Harmony, which is a series of messages. Each has a header with its channel and any recipient."""

import re
from collections.abc import Callable

from outrider.reply_format import HARMONY_CHANNEL, HARMONY_END, HARMONY_MESSAGE, HARMONY_START
from outrider_services.gateway.chat.reply_reader import ReplyReader
from outrider_services.gateway.chat.scanner import Reader, Scanner
from outrider_services.gateway.events import ReasoningDelta, TextDelta

NEXT_MESSAGE = HARMONY_START + "assistant"  # The prompt ends with it too.
FUNCTIONS = "functions."
_CHANNEL = re.compile(re.escape(HARMONY_CHANNEL) + r"\s*(\w+)")
_RECIPIENT = re.compile(r"to=([^\s<]+)")


def read_harmony(reply: ReplyReader, channel: str | None) -> Reader[None]:
    """`channel` is that of the message which the prompt leaves open, if any.

    Analysis is reasoning. A message to a known tool is a call. All else, such as a preamble, is content.
    """
    scanner, recipient = reply.scanner, ""
    if channel is None and not (yield from _is_at_header(scanner)):
        channel = "final"
    written: set[bool] = set()  # whether each earlier message was reasoning
    while True:
        if channel is None:
            header: list[str] = []
            if not (yield from scanner.copy_until(HARMONY_MESSAGE, header.append)):
                return
            channel, recipient = (_find_last(pattern, "".join(header)) for pattern in (_CHANNEL, _RECIPIENT))
            reply.drop("")
        is_reasoning, name = channel == "analysis", recipient.removeprefix(FUNCTIONS)
        add = reply.add_reasoning if is_reasoning else reply.add_content
        if name in reply.tool_names and (yield from scanner.skip("{")):
            yield from reply.read_arguments(name)
            add = reply.drop
        elif (yield from scanner.peek()):
            if is_reasoning in written:
                reply.events.append(ReasoningDelta("\n\n") if is_reasoning else TextDelta("\n\n"))
            written.add(is_reasoning)
        if not (yield from _copy_message(scanner, add)):
            return
        channel = None


def _is_at_header(scanner: Scanner) -> Reader[bool]:
    for start in (HARMONY_CHANNEL, "to=", HARMONY_START, HARMONY_MESSAGE):
        if taken := (yield from scanner.skip(start)):
            scanner.give_back(taken)
            return True
    return False


def _copy_message(scanner: Scanner, add: Callable[[str], None]) -> Reader[bool]:
    """Returns whether another message follows. An <|end|> with more text after it is one that the model spelled out."""
    while found := (yield from scanner.copy_until_any((HARMONY_END, NEXT_MESSAGE), add)):
        if found.endswith(NEXT_MESSAGE) or (yield from _is_at_header(scanner)):
            return True
        if not (yield from scanner.peek()):
            break
        add(found)
    return False


def _find_last(pattern: re.Pattern[str], header: str) -> str:
    """gpt-oss-20b sometimes begins a header twice."""
    return str(["", *pattern.findall(header)][-1])
