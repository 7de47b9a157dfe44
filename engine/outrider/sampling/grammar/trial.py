"""Prepares a grammar in a process that may die: a long chain of references overflows llguidance's stack.

Its schemas are rewritten there too, so that this work never holds the engine's interpreter lock.
"""

import os
import resource
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from outrider.errors import RequestError

_MAX_SECONDS, _MAX_BYTES = 10, 1 << 30  # of processor time, and of memory
_MAX_WAIT_SECONDS = 60
_STACK_BYTES = 2 << 20  # less than a thread's, so that what passes here cannot overflow there
_READY, _REFUSED = b"+", b"-"


def prepare_grammar(grammar: str) -> str:
    """Returns the grammar in llguidance's syntax, safe to compile here. llguidance may still report an error in it."""
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_MAX_WAIT_SECONDS, env=environment
        )
        if not done.returncode and done.stdout.startswith(_READY):
            return done.stdout[1:].decode()
        if not done.returncode and done.stdout.startswith(_REFUSED):
            raise RequestError(done.stdout[1:].decode(), "grammar")
    limits = f"{_MAX_SECONDS} s and {_MAX_BYTES >> 30} GiB"
    raise RequestError(f"the grammar is too large or too deep to compile within {limits}", "grammar")


def _prepare(grammar: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    from outrider.sampling.grammar.enforcement import expand_schemas

    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, _MAX_SECONDS),
        (resource.RLIMIT_DATA, _MAX_BYTES),
    ):
        with suppress(ValueError):  # the limit is lower already, or the system has none
            resource.setrlimit(kind, (limit, limit))
    try:
        expanded = expand_schemas(grammar)
    except RequestError as error:
        sys.stdout.buffer.write(_REFUSED + str(error).encode(errors="replace"))
    else:
        LLMatcher(LLTokenizer("byte"), expanded, log_level=0).compute_bitmask()
        sys.stdout.buffer.write(_READY + expanded.encode())


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_prepare, args=[sys.stdin.buffer.read().decode()]).start()
