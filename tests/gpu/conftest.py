import sys
from dataclasses import replace

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # Triton is built for nothing else


@pytest.fixture(autouse=True, scope="package")
def quicker_interpreter():
    """Half of the interpreter's time goes into overflow checks that it never reports, and into patching
    triton.language again at every call of a device function.
    """
    from triton.runtime import interpreter

    builder, call, patched = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__, set()

    def call_patching_once(function, *arguments, **named):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **named)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_patching_once)
        yield
