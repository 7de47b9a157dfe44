"""How the deployment's record names checkpoint stores and Kafka topics: by a location, which holds no credentials."""

import re
from pathlib import Path

from outrider_learning.config import DEFAULT_STORE, KafkaConfig, Storage

UNKNOWN_STORE = "unknown"  # stands for the store that release 7a5ff5d used, which it did not record


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=://).*@|\?.*", "", url) if "://" in url else url


def store_location(url: str, state_dir: Path) -> str:
    """Returns the URL without credentials. The default store is named relatively, so the state folder can move."""
    location = without_credentials(url).removeprefix("file://").rstrip("/")
    return DEFAULT_STORE if location == str(state_dir / DEFAULT_STORE) else location


def store_url(location: str, storage: Storage) -> str:
    return location if "://" in location else str(storage.state_dir / location)


def topic_location(kafka: KafkaConfig) -> str:
    return f"{kafka.topic} at {kafka.servers}"
