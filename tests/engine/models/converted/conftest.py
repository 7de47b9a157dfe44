from functools import cache

import pytest

from tests.engine.models.converted.cases import extract, write_case
from tests.gguf_files import read


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    root = extract(tmp_path_factory.mktemp("converted"))
    return lambda case: root / f"{case}.gguf"


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return cache(lambda case: write_case(tmp_path_factory.mktemp("original"), case))


@pytest.fixture(scope="session")
def content(converted):
    """A case's metadata and tensors."""
    return cache(lambda case: read(converted(case)))
