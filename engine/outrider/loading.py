"""Start-up: checks the models and the memory, then loads."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from outrider.cache.blocks import BLOCK_SLOTS
from outrider.cache.sizing import size_cache
from outrider.drafters.base import Drafter
from outrider.drafters.lookup import LookupDrafter
from outrider.drafters.model import ModelDrafter
from outrider.errors import StartupError
from outrider.executor import Executor, LocalExecutor
from outrider.goodput.controller import Controller
from outrider.goodput.cost import PassCost
from outrider.goodput.profile import cached_curve, initial_cost, measure_curve
from outrider.kernels.backend import choose_backend
from outrider.models.checkpoint import Checkpoint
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


def load_parts(
    target_name: str | Path,
    draft_name: str | Path | None,
    *,
    device: str,
    dtype: str,
    kv_cache_gb: float | None,
    max_model_len: int | None,
    draft_precision: str,
    threads: int | None,
    state_dir: Path | None,
    on_progress: Callable[[str, float], None],
) -> Parts:
    if draft_precision not in ("auto", "exact"):
        raise StartupError(f"draft_precision must be auto or exact, not {draft_precision!r}")
    if threads is not None and threads < 1:
        raise StartupError(f"threads must be at least 1, not {threads}")
    target = Checkpoint(target_name)
    tokenizer = Tokenizer(target.folder)
    draft = None if draft_name is None else Checkpoint(draft_name)
    if draft:
        _check_same_vocabulary(tokenizer, draft)
    checkpoints = [target, draft] if draft else [target]

    backend = choose_backend(device, dtype, target.dtype, threads or available_cores())
    bytes_per_token = sum(backend.cache_bytes_per_token(checkpoint.config) for checkpoint in checkpoints)
    size = size_cache(
        free_bytes=backend.free_memory(),
        weight_bytes=sum(backend.weight_bytes(checkpoint) for checkpoint in checkpoints),
        bytes_per_token=bytes_per_token,
        max_positions=target.config.max_positions,
        on_gpu=backend.device.type == "cuda",
        kv_cache_gb=kv_cache_gb,
        max_model_len=max_model_len,
    )

    def load(checkpoint: Checkpoint, role: str, may_approximate: bool) -> tuple[LocalExecutor, PassCost]:
        config = checkpoint.config
        kernels = backend.create_kernels(config, may_approximate=may_approximate)
        executor = LocalExecutor(checkpoint, kernels, size.num_blocks, size.max_model_len, partial(on_progress, role))
        identity = f"{backend.describe()} {config} {may_approximate}"
        curve = cached_curve(state_dir, identity, partial(measure_curve, executor, size.max_model_len))
        return executor, initial_cost(curve, config, checkpoint.num_parameters, may_hop=checkpoint is draft)

    executor, target_cost = load(target, "target", may_approximate=False)
    drafters: dict[str, Drafter] = {"lookup": LookupDrafter()}
    costs: dict[str, PassCost | None] = {"lookup": None}
    draft_slot = None
    if draft:
        draft_executor, costs["model"] = load(draft, "draft", may_approximate=draft_precision == "auto")
        drafters["model"] = model_drafter = ModelDrafter(
            draft_executor,
            size.num_blocks,
            draft.config.max_positions,
            draft.config.vocab_size,
            target.config.vocab_size,
        )
        draft_slot = DraftSlot(model_drafter, draft_executor, draft.config)
    info = EngineInfo(
        backend=backend.name,
        fallback_reason=backend.fallback_reason,
        device=backend.device.type,
        dtype=str(backend.dtype).removeprefix("torch."),
        max_model_len=size.max_model_len,
        vocab_size=target.config.vocab_size,
        kv_cache_tokens=size.num_blocks * BLOCK_SLOTS,
        kv_cache_bytes=size.num_blocks * BLOCK_SLOTS * bytes_per_token,
        drafters=tuple(drafters),
        draft_version=BASE_VERSION if draft else None,
    )
    tokenizer_end = set() if tokenizer.eos_token_id is None else {tokenizer.eos_token_id}
    end_tokens = target.config.end_tokens | tokenizer_end
    return Parts(info, tokenizer, end_tokens, executor, drafters, Controller(target_cost, costs), draft_slot=draft_slot)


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
