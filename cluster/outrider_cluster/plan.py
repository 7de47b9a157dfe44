"""What the deployments need to know: the settings, with models resolved to folders and keys to digests."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider.cache.sizing import GIB
from outrider.hub import fetch_model
from outrider_cluster.keys_file import read_keys
from outrider_cluster.settings import Settings, reveal
from outrider_learning.config import KafkaConfig, Runtime, Storage, Training, default_training_memory
from outrider_learning.fingerprint import ModelFacts, inspect_model
from outrider_services.access import Access

_RUNTIME_OPTIONS = {"device", "dtype", "draft_precision", "threads"}
_ENGINE_OPTIONS = _RUNTIME_OPTIONS | {"kv_cache_gb", "max_model_len", "learn", "state_dir"}


@dataclass(frozen=True)
class Plan:
    model_name: str
    target: Path
    draft: Path | None
    engine_options: dict[str, Any]
    access: Access
    max_requests: int
    storage: Storage
    training: Training | None  # None under --no-learn, or with no draft to train


def make_plan(settings: Settings, *, loopback_only: bool) -> Plan:
    access = Access.from_keys(read_keys(settings), reveal(settings.admin_key), loopback_only=loopback_only)
    target = fetch_model(settings.target).absolute()
    draft = fetch_model(settings.draft_model).absolute() if settings.draft_model else None
    target_facts, draft_facts = inspect_model(target), inspect_model(draft) if draft else None
    training = None
    if settings.learn and draft and draft_facts:
        runtime = Runtime(draft, target_facts.dtype, **settings.model_dump(include=_RUNTIME_OPTIONS))
        training = _make_training(settings, runtime, draft_facts)
    return Plan(
        model_name=settings.target,
        target=target,
        draft=draft,
        engine_options=settings.model_dump(include=_ENGINE_OPTIONS),
        access=access,
        max_requests=settings.max_requests,
        storage=make_storage(settings, target_facts.fingerprint, draft_facts.fingerprint if draft_facts else "none"),
        training=training,
    )


def make_storage(settings: Settings, target_fingerprint: str, draft_fingerprint: str) -> Storage:
    kafka = None
    if settings.kafka:
        kafka = KafkaConfig(
            servers=settings.kafka,
            topic=settings.kafka_topic,
            tls=settings.kafka_tls,
            ca_file=settings.kafka_ca_file,
            cert_file=settings.kafka_cert_file,
            sasl=settings.kafka_sasl,
            username=settings.kafka_username,
            password=reveal(settings.kafka_password),
        )
    return Storage(
        settings.state_dir,
        target_fingerprint,
        draft_fingerprint,
        kafka=kafka,
        redis_url=reveal(settings.redis),
        checkpoint_url=settings.checkpoint_store,
        retention_bytes=int(settings.retention_gb * GIB),
        retention_seconds=settings.retention_days * 86400,
    )


def _make_training(settings: Settings, runtime: Runtime, draft: ModelFacts) -> Training:
    return Training(
        runtime,
        memory_bytes=int((settings.train_memory_gb or 0) * GIB) or default_training_memory(draft.num_parameters),
        loss=settings.train_loss,
        learning_rate=settings.train_learning_rate,
        min_share=settings.train_share,
        after_records=settings.train_after,
        every_seconds=settings.train_every_hours * 3600,
        on_drift=settings.train_on_drift,
    )
