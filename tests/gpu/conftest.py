import os
import sys

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # Triton is built for nothing else


@pytest.fixture(autouse=True, scope="package")
def quicker_interpreter():
    from tests.gpu.interpreter import speed_up

    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("TRITON_INTERPRET") == "1":
            speed_up(patch)
        yield
