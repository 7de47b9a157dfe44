import pytest

from tests.engine.rig import shared_engine


@pytest.fixture(params=["target", "wrong_draft", "noisy_draft"], ids=["perfect", "wrong", "noisy"])
def engine(request, target):
    return shared_engine(target, request.getfixturevalue(request.param))


@pytest.fixture
def perfect(target):
    return shared_engine(target, target)
