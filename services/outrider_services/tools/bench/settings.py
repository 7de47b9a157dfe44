"""The options that all arms share, as the user typed them."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """It is written whole to the JSON report, so it must never hold an API key."""

    workload: Path | None = None
    skip: int = 0
    limit: int | None = None
    max_tokens: int = 64
    temperature: float = 0.0
    logprobs: bool = False
    seed: int = 0
    timeout: float = 600.0
    concurrency: str | None = None
    per_client: int | None = None
    rate: str | None = None
    duration: str | None = None
    rounds: str | None = None
    pause: float = 1.5  # vLLM's worker polls for 1 s after a reply
    baseline: str | None = None
