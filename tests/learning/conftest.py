import uuid
from dataclasses import replace

import pytest

from outrider_learning.config import KafkaConfig, Storage
from tests.learning.rig import serve_prompts


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path, "target", uuid.uuid4().hex)


@pytest.fixture
def cluster_storage(storage, services):
    return replace(storage, kafka=KafkaConfig(services.kafka, topic=storage.namespace), redis_url=services.redis)


@pytest.fixture(params=["storage", "cluster_storage"], ids=["sqlite", "kafka-and-redis"])
def any_storage(request):
    """Runs a test on one machine's backends and on a cluster's, which must behave alike."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def traffic(target, student):
    """Records of real requests."""
    return serve_prompts(target, student, 160)
