import shutil

import pytest

from tests.engine.models.quantized.archive import extract


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    return extract(tmp_path_factory.mktemp("quantized"))


@pytest.fixture
def copy_case(cases, tmp_path):
    return lambda case: shutil.copytree(cases / case, tmp_path / case)
