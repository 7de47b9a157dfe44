"""Where learning keeps its state, and how it trains."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self, TypeAlias

from outrider.runner.memory import GIB

DEFAULT_STORE = "checkpoints"  # in the state folder
NAMESPACE = r"\w+-\w+"

Loss = Literal["forward-kl", "reverse-kl", "jsd", "tv"]
Bases: TypeAlias = Mapping[
    str, Path | None
]  # each trained drafter's own folder; a head without one starts from nothing


@dataclass(frozen=True)
class KafkaConfig:
    servers: str
    topic: str = "outrider-queries"
    tls: bool = False
    ca_file: Path | None = None
    cert_file: Path | None = None
    sasl: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Storage:
    """One namespace's state. A namespace is a pair of a target and a draft, so state never meets another model.

    The flags give the first of these. Work on the state uses the one that `Deployment` has completed from its record.
    """

    state_dir: Path
    target_fingerprint: str
    draft_fingerprint: str
    kafka: KafkaConfig | None = None
    redis_url: str | None = field(default=None, repr=False)
    checkpoint_url: str | None = field(default=None, repr=False)
    retention_bytes: int = GIB
    retention_seconds: float = 30 * 86400
    features_bytes: int = 4 * GIB
    features_share: float = 1.0  # of logged requests, whose hidden states are stored for heads
    weights: str = ""  # names the models by their weights and vocabulary alone
    given_limits: frozenset[str] = frozenset()  # the fields that the operator set; the others are only defaults
    given_at: float = 0.0
    # From the deployment's record.
    deployment_ids: frozenset[str] = frozenset()
    former_ids: frozenset[str] = frozenset()  # of the deployment that this one was cloned, moved or restored from
    same_targets: frozenset[str] = frozenset()  # fingerprints of the target under other chat templates
    store_marker: str | None = None
    other_stores: tuple[tuple[str, str], ...] = ()  # each one's URL and marker

    def of(self, namespace: str) -> Self:
        target, _, draft = namespace.partition("-")
        return replace(self, target_fingerprint=target, draft_fingerprint=draft)

    def in_store(self, url: str, marker: str | None) -> Self:
        return replace(self, checkpoint_url=url, store_marker=marker, other_stores=())

    def local_namespaces(self) -> list[str]:
        return sorted(path.name for path in self.folder.parent.glob("*") if re.fullmatch(NAMESPACE, path.name))

    @property
    def deployment_id(self) -> str | None:
        return min(self.deployment_ids, default=None)

    @property
    def namespace(self) -> str:
        return f"{self.target_fingerprint}-{self.draft_fingerprint}"

    @property
    def folder(self) -> Path:
        return self.state_dir / "learning" / self.namespace

    @property
    def scratch(self) -> Path:
        """A job's own files. It may be killed at any moment, so others clear them away."""
        return self.folder / "scratch"

    @property
    def downloads(self) -> Path:
        """Drafts that a target is loading from a remote store."""
        return self.folder / "downloads"

    @property
    def store_url(self) -> str:
        return self.checkpoint_url or str(self.state_dir / DEFAULT_STORE)

    @property
    def busy_file(self) -> Path:
        return self.state_dir / "busy.lock"


@dataclass(frozen=True)
class Runtime:
    """How the draft is served, which the gate must reproduce."""

    bases: Bases
    target_dtype: str  # as safetensors names it; `dtype="auto"` follows it
    device: str = "auto"
    dtype: str = "auto"
    draft_precision: str = "auto"
    threads: int | None = None
    target: str = ""  # a folder or a hub name; a head is trained on its embedding and its output layer


@dataclass(frozen=True)
class Training:
    runtime: Runtime
    memory_bytes: int
    loss: Loss = "forward-kl"
    learning_rate: float = 1e-4
    min_share: float = 0.0
    max_domains: int = 0
    # What starts a job. 0 turns a trigger off.
    after_records: int = 64
    every_seconds: float = 0.0
    on_drift: float = 0.05


def least_training_memory(num_parameters: int) -> int:
    """Weights, gradients and Adam's moments in fp32, a bf16 copy, and a batch's activations."""
    return 18 * num_parameters + min(GIB, 8 * num_parameters)


def default_training_memory(num_parameters: int) -> int:
    """With room for torch itself, a deep model's activations and a large vocabulary's logits."""
    return 24 * num_parameters + 4 * GIB
