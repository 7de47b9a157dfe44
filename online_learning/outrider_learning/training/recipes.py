"""What differs between training a draft model and training a head. The gate and all the rest are the same."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol, cast

from outrider.errors import StartupError
from outrider.kernels.backend import Backend
from outrider.models.checkpoint import Checkpoint, open_replacement
from outrider.models.config import ModelConfig
from outrider.models.linear_weight import LinearWeight
from outrider.models.weights import Packed
from outrider.names import MODEL
from outrider.runner.loader import choose_quantization
from outrider.speculative.drafters.draft_model import plan_model
from outrider.speculative.drafters.spec import PlanContext
from outrider.speculative.heads.checkpoint import HeadWeights
from outrider.speculative.heads.loading import open_head, open_head_replacement
from outrider.speculative.heads.mtp_weights import MtpWeights
from outrider.speculative.registry import DRAFTERS
from outrider.trace import Trace
from outrider_learning.config import Storage, Training
from outrider_learning.log.record import Record, decode, shorten
from outrider_learning.replay.server import ReplayedDrafter
from outrider_learning.storage.hidden_states import FeatureStore
from outrider_learning.training.distill import BATCH_TOKENS, Student, count_epochs
from outrider_learning.training.evaluate import DraftLogits, run_draft_head, run_draft_model
from outrider_learning.training.head_mtp import MtpStudent
from outrider_learning.training.head_student import HeadStudent, plan_epochs
from outrider_learning.training.memory import MAX_REQUEST_TOKENS, needs_checkpointing

_FROZEN_PER_TRAINED = 8  # so many weights of 2 bytes take the memory of one that is trained


class TrainingRecipe(Protocol):
    """How one kind of draft is opened, trained and scored. Each recipe has its own types of weights and student."""

    base: Any  # the weights that the server was started with

    def open(self, folder: Path) -> Any: ...

    def select(self, payloads: Sequence[bytes]) -> list[Record]: ...

    def read(self, records: Sequence[Record]) -> Iterator[Trace]: ...

    def count_tokens(self, parent: Any, records: Sequence[Record]) -> int: ...

    def create_student(self, parent: Any, records: Sequence[Record]) -> Any: ...

    def train(self, student: Any, records: Sequence[Record], on_progress: Callable[[float], None]) -> float: ...

    def run_draft(self, weights: Any, traces: Sequence[Trace]) -> Iterator[DraftLogits]: ...

    def for_replay(self) -> ReplayedDrafter: ...


def open_recipe(drafter: str, backend: Backend, storage: Storage, training: Training) -> TrainingRecipe:
    return _ModelRecipe(backend, training) if drafter == MODEL else _HeadRecipe(drafter, backend, storage, training)


class _RecipeBase:
    def __init__(self, config: ModelConfig, backend: Backend, training: Training) -> None:
        self._config = config
        backend.check([config])
        self._backend = backend
        self._training = training
        self._quantization = None
        with suppress(StartupError):  # a trainer without the server's kernels scores the weights unrounded
            self._quantization = choose_quantization(self._training.runtime.engine_config, backend, is_draft=True)

    def _check_memory(self, num_parameters: int, num_tokens: int) -> bool:
        """Returns whether training needs activation checkpointing."""
        limit, free = self._training.memory_bytes, self._backend.free_memory()
        return needs_checkpointing(self._config, num_parameters, num_tokens, limit, free)


class _ModelRecipe(_RecipeBase):
    def __init__(self, backend: Backend, training: Training) -> None:
        self.base = Checkpoint(str(training.runtime.bases[MODEL]))
        super().__init__(self.base.config, backend, training)

    def open(self, folder: Path) -> Checkpoint:
        return open_replacement(folder, self._config)

    def select(self, payloads: Sequence[bytes]) -> list[Record]:
        return list(map(decode, payloads))

    def read(self, records: Sequence[Record]) -> Iterator[Trace]:
        return (shorten(record.trace, min(MAX_REQUEST_TOKENS, self._config.max_positions)) for record in records)

    def count_tokens(self, parent: Checkpoint, records: Sequence[Record]) -> int:
        traces = list(self.read(records))
        return count_epochs(traces) * sum(len(trace.tokens) - 1 for trace in traces)

    def create_student(self, parent: Checkpoint, records: Sequence[Record]) -> Student:
        num_tokens = max(BATCH_TOKENS, *(len(trace.verdicts) for trace in self.read(records)))
        return Student(parent, self._backend.device, checkpoints=self._check_memory(parent.num_parameters, num_tokens))

    def train(self, student: Student, records: Sequence[Record], on_progress: Callable[[float], None]) -> float:
        return student.train(list(self.read(records)), self._training.loss, self._training.learning_rate, on_progress)

    def run_draft(self, weights: Checkpoint, traces: Sequence[Trace]) -> Iterator[DraftLogits]:
        return run_draft_model(weights, self._backend, self._quantization, traces)

    def for_replay(self) -> ReplayedDrafter:
        return ReplayedDrafter(MODEL, plan_model(self.base), self._backend, self._quantization, self._config)


class _HeadRecipe(_RecipeBase):
    def __init__(self, drafter: str, backend: Backend, storage: Storage, training: Training) -> None:
        runtime = training.runtime
        self._drafter = drafter
        self._target = Checkpoint(runtime.target)
        self._features = FeatureStore(storage)
        design = DRAFTERS[drafter].design_head
        assert design is not None
        self.base = open_head(drafter, runtime.bases[drafter], self._target, design)
        super().__init__(self.base.config, backend, training)

    def open(self, folder: Path) -> HeadWeights:
        return open_head_replacement(folder, self.base.head, self._target)

    def select(self, payloads: Sequence[bytes]) -> list[Record]:
        return self._features.select(map(decode, payloads))

    def read(self, records: Sequence[Record]) -> Iterator[Trace]:
        return (trace for record in records if (trace := self._features.read(record)) and self._suits(trace))

    def count_tokens(self, parent: HeadWeights, records: Sequence[Record]) -> int:
        return plan_epochs(parent)[0] * sum(min(MAX_REQUEST_TOKENS, len(record.trace.tokens)) - 1 for record in records)

    def create_student(self, parent: HeadWeights, records: Sequence[Record]) -> HeadStudent:
        num_parameters = parent.num_parameters + parent.num_frozen_parameters // _FROZEN_PER_TRAINED
        self._check_memory(num_parameters, BATCH_TOKENS)  # with one layer, checkpointing would save nothing
        student = MtpStudent if isinstance(parent, MtpWeights) else HeadStudent
        return student(parent, self._target, self._backend.device)

    def train(self, student: HeadStudent, records: Sequence[Record], on_progress: Callable[[float], None]) -> float:
        return student.train(records, self.read, self._training.loss, self._training.learning_rate, on_progress)

    def run_draft(self, weights: HeadWeights, traces: Sequence[Trace]) -> Iterator[DraftLogits]:
        return run_draft_head(weights, self._backend, self._quantization, self._target.read_embedding(), traces)

    def for_replay(self) -> ReplayedDrafter:
        @cache
        def pack_embedding() -> Packed:
            return self._backend.create_packer().pack_embedding(LinearWeight.dense(self._target.read_embedding()))

        spec, runtime = DRAFTERS[self._drafter], self._training.runtime
        tokenizer = cast(Any, None)  # a head shares the target's, and checks none
        plan = spec.plan(PlanContext(spec, runtime.bases[spec.name], self._target, tokenizer, runtime.engine_config))
        return ReplayedDrafter(spec.name, plan, self._backend, self._quantization, self._target.config, pack_embedding)

    def _suits(self, trace: Trace) -> bool:
        """Whether the trace fits this head. It has the layers of the heads that were loaded when it was stored."""
        head, by_layer = self.base.head, trace.features.by_layer if trace.features else {}
        return (
            all(layer in by_layer and by_layer[layer].shape[1] == head.target_width for layer in head.aux_layers)
            and len(trace.tokens) <= head.model.max_positions
            and max(trace.tokens.max(), trace.top_ids.max()) < head.model.vocab_size
        )
