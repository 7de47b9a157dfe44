"""How the deployment's record names checkpoint stores and Kafka topics: by a location, which holds no credentials."""

import re
from pathlib import Path

from outrider_learning.config import DEFAULT_STORE, KafkaConfig, Storage

UNKNOWN_STORE = "unknown"  # where 7a5ff5d kept drafts that its registry lists: it did not record that


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=://).*@|\?.*", "", url) if "://" in url else url


def store_location(url: str, state_dir: Path) -> str:
    """The store in the state folder is recorded by its name alone, so that the folder can be moved."""
    location = without_credentials(url).removeprefix("file://").rstrip("/")
    return DEFAULT_STORE if location == str(state_dir / DEFAULT_STORE) else location


def store_url(location: str, storage: Storage) -> str:
    return location if "://" in location else str(storage.state_dir / location)


def topic_location(kafka: KafkaConfig) -> str:
    return f"{kafka.topic} at {kafka.servers}"
