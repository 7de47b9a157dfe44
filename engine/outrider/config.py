"""The engine's options. They mean what the server's options of the same names do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from outrider.errors import StartupError
from outrider.names import ADAPTER_RULE, is_adapter_name

_CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "draft_precision": ("auto", "exact", "int8", "int4"),
    "quantize": ("none", "int8", "int4"),
}


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """An invalid value raises StartupError. The sizes are checked later, against the model and the free memory."""

    device: str = "auto"
    dtype: str = "auto"
    quantize: str = "none"  # of the target's weights
    draft_precision: str = "auto"  # "auto" lets a draft's weights be rounded where that is known to pay
    deterministic: bool = False  # whether a GPU's kernels must give a token the same bits in any batch or tree
    overlap: bool = True  # whether the host prepares a step while a GPU runs the one before
    enforce_eager: bool = False  # whether a GPU runs without CUDA graphs
    threads: int | None = None
    kv_cache_gb: float | None = None
    gpu_memory_utilization: float | None = None  # the share of a GPU's memory that the engine may fill
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    domain_memory_gb: float = 1.0  # for the drafts of domains
    state_dir: Path | None = None  # keeps the start-up profile for the next start
    learn: bool = True  # whether requests may be traced, and their replies kept for the lookup drafter
    owns_gpu: bool = False  # whether no other process needs the GPU's memory
    lora_modules: Mapping[str, str | Path] = field(default_factory=dict)  # each adapter's folder or hub name

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise StartupError(f"{name} must be {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}")
        for name in ("threads", "max_num_seqs", "max_num_batched_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise StartupError(f"{name} must be at least 1, not {value}")
        if (share := self.gpu_memory_utilization) is not None and not 0 < share <= 1:
            raise StartupError(f"gpu_memory_utilization must be above 0 and at most 1, not {share}")
        if not isinstance(self.lora_modules, Mapping):
            raise StartupError("lora_modules must map each adapter's name to its folder or hub name")
        for name, source in self.lora_modules.items():
            if not is_adapter_name(name):
                raise StartupError(f"an adapter's name {ADAPTER_RULE}, not {name!r:.100}")
            if not (isinstance(source, str | Path) and source):
                raise StartupError(f"adapter {name}: its source must be a folder or a hub name, not {source!r:.100}")
