"""Chooses the records for a task."""

from outrider_learning.buffer import HELD_OUT_ONE_IN, ReplayBuffer
from outrider_learning.errors import LearningError
from outrider_learning.registry.drafts import Drafts
from outrider_learning.trainer.gate import MIN_PROMPTS
from outrider_learning.trainer.tasks import Train, Watch

_MAX_FRESH = 1024
_MIN_REPLAY = 32
_MAX_HELD_OUT = 48
_FIRST_WATCH, _WATCH_GROWTH, _MAX_WATCHED = 16, 4, 32


def plan_training(job_id: str, name: str, drafts: Drafts, buffer: ReplayBuffer, now: float) -> Train:
    """What the active draft has not seen, and as much again of what it has, so that it does not forget."""
    parent = drafts.find(drafts.head)
    seen_until = parent.data_until if parent else 0.0
    fresh = buffer.fresh(seen_until, now, _MAX_FRESH)
    records = fresh + buffer.replay(seen_until, max(len(fresh), _MIN_REPLAY))
    held_out = buffer.held_out(_MAX_HELD_OUT)
    if len(held_out) < MIN_PROMPTS or not records:
        raise LearningError(
            f"too little traffic: {len(records)} prompts to train on and {len(held_out)} held out; the gate needs "
            f"{MIN_PROMPTS}, and holds out one prompt in {HELD_OUT_ONE_IN}"
        )
    return Train(job_id, name, parent, records, held_out, now)


def plan_watch(drafts: Drafts, buffer: ReplayBuffer) -> Watch | None:
    """After a version has served 16 prompts, then 64, 256 and so on. It was trained on none of those requests."""
    if drafts.pinned or (version := drafts.find(drafts.head)) is None:
        return None
    wanted = max(_FIRST_WATCH, version.watched * _WATCH_GROWTH)
    if buffer.count_served_by(version.version, version.data_until, wanted) < wanted:
        return None
    num_served = buffer.count_served_by(version.version, version.data_until, wanted * _WATCH_GROWTH**4)
    records = buffer.served_by(version.version, version.data_until, _MAX_WATCHED)
    return Watch(version, drafts.find(drafts.previous(version.version)), records, num_served)
