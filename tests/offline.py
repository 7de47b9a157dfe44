"""Keeps every test but those marked `real_weights` off the hub, together with the processes that it starts."""

import pytest
from huggingface_hub import constants


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook, since an autouse fixture would come after the fixtures of wider scope."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("real_weights"):
            patch.setenv("HF_HUB_OFFLINE", "1")
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
        return (yield)
