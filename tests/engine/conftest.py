from contextlib import nullcontext

import pytest

from tests.engine.emulation.builds import EMULATED, emulating
from tests.engine.rig import shared_engine


@pytest.fixture(autouse=True)
def emulation(request):
    """A test whose `backend` is a build that this CPU cannot run gets an emulated one."""
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    name = str(parameters.get("backend")).split()[0]
    with emulating(name) if name in EMULATED else nullcontext():
        yield


@pytest.fixture(params=["target", "wrong_draft", "noisy_draft"], ids=["perfect", "wrong", "noisy"])
def engine(request, target):
    return shared_engine(target, request.getfixturevalue(request.param))


@pytest.fixture
def perfect(target):
    return shared_engine(target, target)
