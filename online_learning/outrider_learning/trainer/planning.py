"""Chooses the records for a task."""

from outrider_learning.buffer import ReplayBuffer
from outrider_learning.errors import LearningError
from outrider_learning.log.record import decode
from outrider_learning.registry.drafts import Drafts
from outrider_learning.trainer.gate import MIN_PROMPTS
from outrider_learning.trainer.tasks import Train, Watch

MIN_NEW_PROMPTS = 3 * MIN_PROMPTS
_MAX_FRESH = 1024
_MIN_REPLAY = 32
_MAX_HELD_OUT = 48
_FIRST_WATCH, _WATCH_GROWTH, _MAX_WATCHED = 16, 4, 32


def plan_training(job_id: str, name: str, drafts: Drafts, buffer: ReplayBuffer, now: float) -> Train:
    """What the active draft has not seen, and as much again of what it has, so that it does not forget."""
    parent = drafts.find(drafts.head)
    seen_until = parent.data_until if parent else 0.0
    fresh = buffer.fresh(seen_until, now, _MAX_FRESH)
    held_out = buffer.held_out(_MAX_HELD_OUT)
    # Among few prompts, chance may hold out almost none. Then this job also holds out some that no draft has seen.
    if (shortfall := min(2 * MIN_PROMPTS, (len(fresh) + len(held_out)) // 3) - len(held_out)) > 0:
        lent = [payload for payload in fresh if not buffer.had_prompt(decode(payload), seen_until)][:shortfall]
        fresh, held_out = [payload for payload in fresh if payload not in lent], held_out + lent
    records = fresh + buffer.replay(seen_until, max(len(fresh), _MIN_REPLAY))
    if len(held_out) < MIN_PROMPTS or not records:
        raise LearningError(f"too little traffic: a job needs {MIN_NEW_PROMPTS} different prompts that are new")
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
