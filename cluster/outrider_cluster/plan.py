"""What the deployments need to know: the settings, with models resolved to folders and keys to digests."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider_services.access import Access


@dataclass(frozen=True)
class Plan:
    model_name: str
    target: Path
    draft: Path | None
    engine_options: dict[str, Any]
    access: Access
    max_requests: int
