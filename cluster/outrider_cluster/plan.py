"""What the deployments need to know: the settings, with keys reduced to digests."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider.cache.sizing import GIB
from outrider.errors import StartupError
from outrider.hub import fetch_model
from outrider_cluster.chat_template import read_chat_template
from outrider_cluster.keys_file import read_keys
from outrider_cluster.settings import Settings, flag_name, reveal
from outrider_learning.config import KafkaConfig, Runtime, Storage, Training, default_training_memory
from outrider_learning.fingerprint import ModelFacts, inspect_model
from outrider_services.access import Access

_RUNTIME_OPTIONS = {"device", "dtype", "draft_precision", "threads"}
_ENGINE_OPTIONS = _RUNTIME_OPTIONS | {"quantize", "kv_cache_gb", "max_model_len", "learn", "state_dir"}


@dataclass(frozen=True)
class Learning:
    """As one node sees it."""

    draft: Path | None
    storage: Storage
    training: Training | None


@dataclass(frozen=True)
class Plan:
    settings: Settings  # without the API and admin keys
    access: Access
    chat_template: str | None
    # Each a folder, or a hub name for every node to fetch.
    target: str
    draft: str | None

    @property
    def trains(self) -> bool:
        return self.settings.learn and self.draft is not None

    @property
    def is_split(self) -> bool:
        return self.settings.placement == "split"

    @property
    def engine_options(self) -> dict[str, Any]:
        return self.settings.model_dump(include=_ENGINE_OPTIONS) | {
            "owns_gpu": self._owns_gpu(self.settings.target_gpus)
        }

    @property
    def draft_options(self) -> dict[str, Any]:
        options = self.settings.model_dump(include=_RUNTIME_OPTIONS | {"state_dir"})
        return options | {
            "kv_cache_gb": self.settings.draft_kv_cache_gb,
            "owns_gpu": self._owns_gpu(self.settings.draft_gpus),
        }

    def find_learning(self, target: ModelFacts) -> Learning:
        """Downloads the draft model, if this node lacks it."""
        if self.draft is None:
            return Learning(None, make_storage(self.settings, target.fingerprint, "none"), None)
        draft = fetch_model(self.draft).absolute()
        facts = inspect_model(draft)
        runtime = Runtime(draft, target.dtype, **self.settings.model_dump(include=_RUNTIME_OPTIONS))
        training = _make_training(self.settings, runtime, facts) if self.trains else None
        return Learning(draft, make_storage(self.settings, target.fingerprint, facts.fingerprint), training)

    def _owns_gpu(self, reserved: float) -> bool:
        """A replica that reserves none uses the first GPU of its node, whoever has reserved that."""
        settings = self.settings
        shares = [
            settings.target_gpus,
            settings.draft_gpus or not self.is_split,
            settings.trainer_gpus or not self.trains,
        ]
        return reserved >= 1 and (settings.node_groups or all(shares))


def plan_for_this_machine(settings: Settings, *, loopback_only: bool) -> Plan:
    if settings.node_groups:
        raise StartupError("--node-groups needs --ray-address")
    access, template = _make_access(settings, loopback_only=loopback_only), _read_template(settings)
    target = str(fetch_model(settings.target).absolute())
    draft = str(fetch_model(settings.draft_model).absolute()) if settings.draft_model else None
    return Plan(_without_keys(settings), access, template, target, draft)


def plan_for_cluster(settings: Settings) -> Plan:
    """Nodes share no disk, so what one machine keeps in its state folder must be in services."""
    needed = ["redis", "checkpoint_store", *(["kafka"] if settings.learn and settings.draft_model else [])]
    if missing := [flag_name(name) for name in needed if not getattr(settings, name)]:
        raise StartupError(f"a cluster's replicas share no state folder, so it needs {' and '.join(missing)}")
    draft = settings.draft_model and _anchor(settings.draft_model)
    access, template = _make_access(settings, loopback_only=False), _read_template(settings)
    return Plan(_without_keys(settings), access, template, _anchor(settings.target), draft)


def _anchor(model: str) -> str:
    return str(fetch_model(model)) if os.path.isdir(os.path.expanduser(model)) else model  # noqa: PTH111, PTH112


def _make_access(settings: Settings, *, loopback_only: bool) -> Access:
    access = Access(reveal(settings.api_key), reveal(settings.admin_key), loopback_only=loopback_only)
    if settings.keys_file:
        access.set_keys(read_keys(settings.keys_file, access))
    return access


def _read_template(settings: Settings) -> str | None:
    return read_chat_template(settings.chat_template) if settings.chat_template else None


def _without_keys(settings: Settings) -> Settings:
    return settings.model_copy(update={"api_key": None, "admin_key": None})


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
        min_share=1 if settings.trainer_gpus >= 1 else settings.train_share,  # a GPU of its own is never busy
        after_records=settings.train_after,
        every_seconds=settings.train_every_hours * 3600,
        on_drift=settings.train_on_drift,
    )
