"""Start-up: checks the models, and puts an engine's parts together."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from outrider.cache.blocks import BLOCK_SLOTS
from outrider.drafters.base import Drafter
from outrider.drafters.forced import ForcedDrafter
from outrider.drafters.lookup import LookupDrafter
from outrider.drafters.remote.drafter import RemoteDrafter
from outrider.drafters.remote.service import DraftService
from outrider.errors import StartupError
from outrider.executor import Executor
from outrider.goodput.controller import Controller
from outrider.goodput.cost import PassCost
from outrider.loader import Loader
from outrider.models.checkpoint import FLOAT_TYPES, Checkpoint
from outrider.models.sharding import Shard
from outrider.outputs import BASE_VERSION, EngineInfo
from outrider.parallel import Ranks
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
    remote: RemoteDrafter | None,
    ranks: Ranks | None,
    **options: Any,
) -> Parts:
    """With `remote`, the draft is checked against the target but not loaded."""
    target = Checkpoint(target_name, shard=Shard(0, ranks.size if ranks else 1))
    tokenizer = Tokenizer(target.folder)
    draft = None if draft_name is None else Checkpoint(draft_name)
    if draft:
        _check_same_vocabulary(tokenizer, draft)
    loader = Loader(
        {"target": target} | ({"draft": draft} if draft and not remote else {}), target.dtype, ranks=ranks, **options
    )
    backend, size = loader.backend, loader.size

    executor, target_cost = loader.executors["target"], loader.profile("target")
    drafters: dict[str, Drafter] = {"grammar": ForcedDrafter(), "lookup": LookupDrafter()}
    costs: dict[str, PassCost | None] = dict.fromkeys(drafters)
    draft_slot = None
    if remote:
        add_remote(remote, backend.processors(), drafters, costs)
    elif draft:
        drafters["model"], costs["model"], draft_slot = loader.create_drafter(target.config.vocab_size)
    info = EngineInfo(
        backend=backend.name,
        fallback_reason=backend.fallback_reason,
        device=backend.device.type,
        dtype=str(backend.dtype).removeprefix("torch."),
        quantize=options["quantize"],
        tensor_parallel=target.shard.size,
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
    loader = Loader({"draft": Checkpoint(name)}, FLOAT_TYPES[target_dtype], **options)
    drafter, cost, slot = loader.create_drafter(target_vocab_size)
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
