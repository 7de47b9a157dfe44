"""Compiles a grammar in a process that may die: a long chain of references overflows llguidance's stack."""

import resource
import subprocess
import sys
import threading
from contextlib import suppress

_MAX_SECONDS, _MAX_BYTES = 10, 1 << 30
_STACK_BYTES = 2 << 20  # less than a thread's, so that what passes here cannot overflow there


def survives_compiling(grammar: str) -> bool:
    """An error that llguidance reports counts as surviving."""
    try:
        command = [sys.executable, "-P", __file__]
        return not subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_MAX_SECONDS).returncode
    except subprocess.TimeoutExpired:
        return False


def _compile(grammar: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
