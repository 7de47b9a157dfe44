import pytest

from outrider_learning.config import Storage
from outrider_learning.registry.registry import Registry


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "state", "target", "draft")


@pytest.fixture
def registry(storage):
    return Registry(storage)
