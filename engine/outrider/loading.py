"""Start-up: checks the models and the memory, then loads."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from outrider.cache.blocks import BLOCK_SLOTS
from outrider.cache.sizing import size_cache
from outrider.drafters.base import Drafter
from outrider.drafters.lookup import LookupDrafter
from outrider.drafters.model import ModelDrafter
from outrider.drafters.remote.drafter import RemoteDrafter
from outrider.drafters.remote.service import DraftService
from outrider.errors import StartupError
from outrider.executor import Executor, LocalExecutor
from outrider.goodput.controller import Controller
from outrider.goodput.cost import PassCost
from outrider.goodput.profile import cached_curve, initial_cost, measure_curve
from outrider.kernels.backend import choose_backend
from outrider.models.checkpoint import FLOAT_TYPES, Checkpoint
from outrider.outputs import BASE_VERSION, EngineInfo
from outrider.resources import available_cores
from outrider.swapping import DraftSlot
from outrider.tokenizer import Tokenizer


@dataclass(frozen=True)
class Parts:
    info: EngineInfo
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    executor: Executor
    drafters: dict[str, Drafter]
    controller: Controller
    clock: Callable[[], float] = time.perf_counter
    draft_slot: DraftSlot | None = None


class _Loader:
    """Loads models that share a device, each with a KV cache of the same number of blocks. They go by role."""

    def __init__(
        self,
        checkpoints: Mapping[str, Checkpoint],
        target_dtype: torch.dtype,
        *,
        device: str,
        dtype: str,
        kv_cache_gb: float | None,
        max_model_len: int | None = None,
        draft_precision: str,
        quantize: str = "none",
        threads: int | None,
        state_dir: Path | None,
        on_progress: Callable[[str, float], None],
    ) -> None:
        if draft_precision not in ("auto", "exact"):
            raise StartupError(f"draft_precision must be auto or exact, not {draft_precision!r}")
        if threads is not None and threads < 1:
            raise StartupError(f"threads must be at least 1, not {threads}")
        if quantize not in ("none", "int8"):
            raise StartupError(f"quantize must be none or int8, not {quantize!r}")
        self._checkpoints = checkpoints
        self._may_approximate = {"target": quantize == "int8", "draft": draft_precision == "auto"}
        self._state_dir = state_dir
        self._on_progress = on_progress
        self.backend = backend = choose_backend(device, dtype, target_dtype, threads or available_cores())
        if quantize != "none" and backend.library is None:
            reason = backend.fallback_reason or "this is a GPU"
            raise StartupError(f"quantize {quantize} needs the native CPU kernels, but {reason}")
        self.bytes_per_token = sum(backend.cache_bytes_per_token(model.config) for model in checkpoints.values())
        self.size = size_cache(
            free_bytes=backend.free_memory(),
            weight_bytes=sum(
                backend.weight_bytes(model, may_approximate=self._may_approximate[role])
                for role, model in checkpoints.items()
            ),
            bytes_per_token=self.bytes_per_token,
            max_positions=next(iter(checkpoints.values())).config.max_positions,
            on_gpu=backend.device.type == "cuda",
            kv_cache_gb=kv_cache_gb,
            max_model_len=max_model_len,
        )

    def load(self, role: str) -> tuple[LocalExecutor, PassCost]:
        checkpoint, may_approximate = self._checkpoints[role], self._may_approximate[role]
        config, size = checkpoint.config, self.size
        kernels = self.backend.create_kernels(config, may_approximate=may_approximate)
        on_progress = partial(self._on_progress, role)
        executor = LocalExecutor(checkpoint, kernels, size.num_blocks, size.max_model_len, on_progress)
        identity = f"{self.backend.describe()} {config} int8={may_approximate}"
        curve = cached_curve(self._state_dir, identity, partial(measure_curve, executor, size.max_model_len))
        return executor, initial_cost(curve, config, checkpoint.num_parameters, may_hop=role == "draft")

    def load_draft(self, target_vocab_size: int) -> tuple[ModelDrafter, PassCost, DraftSlot]:
        draft, (executor, cost) = self._checkpoints["draft"], self.load("draft")
        max_positions = min(draft.config.max_positions, self.size.max_model_len)
        drafter = ModelDrafter(
            executor, self.size.num_blocks, max_positions, draft.config.vocab_size, target_vocab_size
        )
        return drafter, cost, DraftSlot(drafter, executor, draft.config)


def load_parts(
    target_name: str | Path, draft_name: str | Path | None, *, remote: RemoteDrafter | None, **options: Any
) -> Parts:
    """With `remote`, the draft is checked against the target but not loaded."""
    target = Checkpoint(target_name)
    tokenizer = Tokenizer(target.folder)
    draft = None if draft_name is None else Checkpoint(draft_name)
    if draft:
        _check_same_vocabulary(tokenizer, draft)
    loader = _Loader({"target": target} | ({"draft": draft} if draft and not remote else {}), target.dtype, **options)
    backend, size = loader.backend, loader.size

    executor, target_cost = loader.load("target")
    drafters: dict[str, Drafter] = {"lookup": LookupDrafter()}
    costs: dict[str, PassCost | None] = {"lookup": None}
    draft_slot = None
    if remote:
        add_remote(remote, backend.processors(), drafters, costs)
    elif draft:
        drafters["model"], costs["model"], draft_slot = loader.load_draft(target.config.vocab_size)
    info = EngineInfo(
        backend=backend.name,
        fallback_reason=backend.fallback_reason,
        device=backend.device.type,
        dtype=str(backend.dtype).removeprefix("torch."),
        quantize=options["quantize"],
        max_model_len=size.max_model_len,
        vocab_size=target.config.vocab_size,
        kv_cache_tokens=size.num_blocks * BLOCK_SLOTS,
        kv_cache_bytes=size.num_blocks * BLOCK_SLOTS * loader.bytes_per_token,
        drafters=tuple(drafters),
        draft_version=BASE_VERSION if draft_slot else None,
    )
    tokenizer_end = set() if tokenizer.eos_token_id is None else {tokenizer.eos_token_id}
    end_tokens = target.config.end_tokens | tokenizer_end
    return Parts(info, tokenizer, end_tokens, executor, drafters, Controller(target_cost, costs), draft_slot=draft_slot)


def add_remote(
    remote: RemoteDrafter, processors: frozenset[str], drafters: dict[str, Drafter], costs: dict[str, PassCost | None]
) -> None:
    """Its cost is not known until it is bound to a replica, and until then it is never asked."""
    drafters |= {"ahead": remote.ahead, "model": remote}
    costs |= {"ahead": None, "model": None}
    remote.start(processors, partial(costs.__setitem__, "model"))


def load_draft_service(name: str | Path, target_dtype: str, target_vocab_size: int, **options: Any) -> DraftService:
    """`target_dtype` is as safetensors names it. The options are the engine's."""
    loader = _Loader({"draft": Checkpoint(name)}, FLOAT_TYPES[target_dtype], **options)
    drafter, cost, slot = loader.load_draft(target_vocab_size)
    return DraftService(drafter, cost, slot, loader.backend.processors(), time.perf_counter)


def _check_same_vocabulary(tokenizer: Tokenizer, draft: Checkpoint) -> None:
    """Compares tokens, not embedding sizes: models of one family often pad theirs differently."""
    ours, theirs = tokenizer.vocabulary(), Tokenizer(draft.folder).vocabulary()
    if ours != theirs:
        token = min(token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token))
        in_target, in_draft = (repr(pieces[token]) if token in pieces else "missing" for pieces in (ours, theirs))
        raise StartupError(
            f"the draft {draft.name} has a different tokenizer: "
            f"id {token} is {in_target} in the target's and {in_draft} in the draft's"
        )
