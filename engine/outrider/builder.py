"""Start-up: checks the models, and puts an engine's parts together."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from outrider.core.block_manager import BLOCK_SIZE, BlockManager
from outrider.errors import StartupError
from outrider.hub import name_source
from outrider.models.checkpoint import FLOAT_TYPES, Checkpoint
from outrider.models.sharding import Shard
from outrider.names import HEADS, LOOKAHEAD, MODEL, SELF, count_domains, main_drafter
from outrider.outputs import BASE_VERSION, EngineInfo
from outrider.runner.loader import Loader
from outrider.runner.model_runner import ModelRunner
from outrider.runner.tensor_parallel import Ranks
from outrider.speculative.drafters.base import Drafter
from outrider.speculative.drafters.grammar import GrammarDrafter
from outrider.speculative.drafters.lookahead import LookaheadDrafter
from outrider.speculative.drafters.ngram import NgramDrafter
from outrider.speculative.drafters.remote.client import RemoteDrafter
from outrider.speculative.drafters.remote.server import DraftServer
from outrider.speculative.goodput.controller import Controller
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.heads.loading import open_head
from outrider.speculative.versions.store import DraftStore
from outrider.speculative.versions.weights import DraftWeights
from outrider.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class EngineParts:
    info: EngineInfo
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    runner: ModelRunner
    drafters: dict[str, Drafter]
    controller: Controller
    blocks: BlockManager
    drafts: DraftStore
    clock: Callable[[], float] = time.perf_counter


def build_engine_parts(
    target_name: str | Path,
    wanted: Mapping[str, Path | None],
    *,
    learn: bool,
    domain_memory_gb: float,
    remote: RemoteDrafter | None,
    ranks: Ranks | None,
    **options: Any,
) -> EngineParts:
    """`wanted` are the drafters with their folders. With `remote`, the draft model is checked but not loaded."""
    target = Checkpoint(target_name, shard=Shard(0, ranks.size if ranks else 1))
    tokenizer, main = Tokenizer(target.folder), main_drafter(wanted)
    if SELF in wanted and (ranks or target.config.num_layers < 2):
        raise StartupError("the self drafter needs a target of two layers or more, without tensor parallelism")
    draft = Checkpoint(folder) if (folder := wanted.get(MODEL)) else None
    if draft:
        check_same_vocabulary(tokenizer, draft)
    models = {"target": target} | ({"draft": draft} if draft and not remote else {})
    heads = {name: open_head(name, wanted[name], target.config) for name in HEADS[::-1] if name in wanted}
    main_weights = models.get("draft") if main == MODEL else heads.get(main or "")
    max_domains = count_domains(domain_memory_gb, main_weights.num_parameters) if main_weights else 0
    domain_bytes = 2 * max_domains * main_weights.num_parameters if main_weights else 0
    loader = Loader(models, target.dtype, ranks=ranks, heads=heads.values(), domain_bytes=domain_bytes, **options)
    backend, size = loader.backend, loader.size

    runner, target_cost, blocks = loader.runners["target"], loader.profile("target"), BlockManager(size.num_blocks)
    drafters: dict[str, Drafter] = {"grammar": GrammarDrafter(), "lookup": NgramDrafter()}
    if LOOKAHEAD in wanted:
        drafters[LOOKAHEAD] = LookaheadDrafter()
    costs: dict[str, CostModel | None] = dict.fromkeys(drafters)
    slots: dict[str, DraftWeights] = {}
    for name, weights in heads.items():
        drafters[name], costs[name], slots[name] = loader.create_head_drafter(name, weights)
    if remote:
        add_remote(remote, backend.processors(), drafters, costs)
    elif draft:
        drafters[MODEL], costs[MODEL], slots[MODEL] = loader.create_model_drafter(target.config.vocab_size)
    if SELF in wanted:
        drafters[SELF], costs[SELF] = loader.create_self_drafter(blocks, learns=learn)
    if main in slots:
        slots[main].max_domains = max_domains
    info = EngineInfo(
        backend=backend.name,
        fallback_reason=backend.fallback_reason,
        device=backend.device.type,
        dtype=str(backend.dtype).removeprefix("torch."),
        quantize=options["quantize"],
        tensor_parallel=target.shard.size,
        max_model_len=size.max_model_len,
        vocab_size=target.config.vocab_size,
        kv_cache_tokens=size.num_blocks * BLOCK_SIZE,
        kv_cache_bytes=size.num_blocks * BLOCK_SIZE * loader.bytes_per_token,
        drafters=tuple(drafters),
        draft_version=BASE_VERSION if main in slots else None,
        max_domains=max_domains,
        source=name_source(target.folder),
    )
    tokenizer_end = set() if tokenizer.eos_token_id is None else {tokenizer.eos_token_id}
    end_tokens = target.config.end_tokens | tokenizer_end
    controller, drafts = Controller(target_cost, costs), DraftStore(slots, main, runner)
    return EngineParts(info, tokenizer, end_tokens, runner, drafters, controller, blocks, drafts)


def add_remote(
    remote: RemoteDrafter, processors: frozenset[str], drafters: dict[str, Drafter], costs: dict[str, CostModel | None]
) -> None:
    """Its cost is not known until it is bound to a replica, and until then it is never asked."""
    drafters |= {"ahead": remote.ahead, "model": remote}
    costs |= {"ahead": None, "model": None}
    remote.start(processors, partial(costs.__setitem__, "model"))


def build_draft_server(name: str | Path, target_dtype: str, target_vocab_size: int, **options: Any) -> DraftServer:
    """`target_dtype` is as safetensors names it. The options are the engine's."""
    loader = Loader({"draft": Checkpoint(name)}, FLOAT_TYPES[target_dtype], **options)
    drafter, cost, slot = loader.create_model_drafter(target_vocab_size)
    return DraftServer(drafter, cost, slot, loader.backend.processors(), time.perf_counter)


def check_same_vocabulary(tokenizer: Tokenizer, draft: Checkpoint) -> None:
    """Compares tokens, not embedding sizes: models of one family often pad theirs differently."""
    ours, theirs = tokenizer.vocabulary(), Tokenizer(draft.folder).vocabulary()
    if ours != theirs:
        token = min(token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token))
        in_target, in_draft = (repr(pieces[token]) if token in pieces else "missing" for pieces in (ours, theirs))
        raise StartupError(
            f"the draft {draft.name} has a different tokenizer: "
            f"id {token} is {in_target} in the target's and {in_draft} in the draft's"
        )
