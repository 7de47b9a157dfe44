"""What learning has gained: the decode speed of held-out requests in a replay, with and without what was learned."""

from pydantic import BaseModel


class Figures(BaseModel):
    """Each `over_` is the server's speed as it is now, over that of another setting on the same requests."""

    over_plain: float  # no speculation
    over_base: float  # a new server: the base draft, and no memory of replies
    over_base_draft: float  # the base draft, with the same memory of replies
    intervals: dict[str, tuple[float, float]]  # 95%, for each of those three by its name
    tokens_per_s: float  # of one request at a time
    tokens_per_step: float
    prompts: int
    tokens: int


class Gain(Figures):
    measured: float  # in Unix time
    requests: int  # that had been logged by then
    drafter: str  # the main drafter, which was replayed together with `lookup`
    versions: dict[str, str]  # that served, by lineage; one that served its base is absent
    domains: dict[str, Figures] = {}


class TrainingCost(BaseModel):
    """Totals of all jobs, whatever their outcome."""

    jobs: int = 0
    seconds: float = 0.0  # in which their processes were allowed to run
    tokens: int = 0
