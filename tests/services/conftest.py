import pytest

from tests.browser import browser as browser
from tests.services.rig import serving


@pytest.fixture(scope="session")
def rig(target):
    """With the perfect draft."""
    with serving(target, target) as rig:
        yield rig


@pytest.fixture(scope="session")
def wrong_rig(target, wrong_draft):
    with serving(target, wrong_draft) as rig:
        yield rig
