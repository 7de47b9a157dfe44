"""The real engine on a simulated clock: its models are tables, and their passes take the time that a formula says."""

import pickle
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from outrider import Engine, SamplingParams
from outrider.builder import EngineParts
from outrider.config import EngineConfig
from outrider.core.batch import BatchShape
from outrider.core.block_manager import BlockManager
from outrider.outputs import EngineInfo
from outrider.speculative.drafters.draft_model import ModelDrafter
from outrider.speculative.drafters.ngram import NgramDrafter
from outrider.speculative.goodput.controller import Controller
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.profiler import measure_curve
from outrider.speculative.remote.client import RemoteDrafter
from outrider.speculative.remote.server import DraftServer
from outrider.speculative.versions.store import DraftStore

# A reply stays within one topic, a block of token ids, which decides how well the draft predicts it.
TOPIC_SIZE, PERIOD, NUM_BLOCKS = 128, 101, 16384
DEADLINE = 0.25
ORDINARY, EASY, HARD, HOPELESS = range(4)
VOCAB_SIZE = 4 * TOPIC_SIZE
_FIRST_CHOICE_BETA = {ORDINARY: (0.9, 0.33), EASY: (9, 0.3), HARD: (1, 3), HOPELESS: (0.9, 0.33)}


@dataclass(frozen=True)
class Speed:
    """Seconds. A pass costs the larger of its memory time and its arithmetic, with a soft corner between them."""

    memory: float
    per_token: float
    per_slot: float
    per_pair: float = 0.0
    corner: float = 6.0  # 1 makes it a straight line

    def __call__(self, shape):
        curve = (self.memory**self.corner + (self.per_token * shape.num_tokens) ** self.corner) ** (1 / self.corner)
        return curve + self.per_slot * shape.num_slots + self.per_pair * shape.num_pairs


@dataclass(frozen=True)
class Machine:
    target: Speed
    draft: Speed
    device: str
    hop: float = 0.0  # a round trip to the draft, paid once in each step that calls it


# SmolLM2-1.7B and its 135M draft on two Zen 5 cores, as the start-up profile finds them.
CPU = Machine(Speed(0.088, 0.0048, 5e-6, 4.4e-7), Speed(0.0044, 0.00055, 4e-7, 2e-7, corner=2), "cpu")
# Llama 8B and 70B on H100s: the fits in SmartSpec's reference code, whose draft takes 0.45 ms a pass and 0.45 a step.
H100_8B = Machine(Speed(0.00694, 1.84e-5, 4.86e-8, corner=1), Speed(0.00045, 1e-6, 2e-9, corner=1), "cuda", 0.00045)
H100_70B = Machine(Speed(0.01835, 6.4e-5, 6.24e-8, corner=1), Speed(0.00045, 1e-6, 2e-9, corner=1), "cuda", 0.00045)


@dataclass(frozen=True)
class Rival:
    """Another drafter: the draft model at another cost, and wrong at a share of the positions."""

    name: str
    cost: float  # over the draft's
    lost_share: tuple[float, ...]  # by topic

    def speed(self, machine):
        times = {
            name: getattr(machine.draft, name) * self.cost for name in ("memory", "per_token", "per_slot", "per_pair")
        }
        return replace(machine.draft, **times)


def _build_tables():
    """By (position, token): the draft's eight likeliest tokens with their probabilities, and the target's choice."""
    rng = np.random.default_rng(0)
    topics = np.arange(VOCAB_SIZE) // TOPIC_SIZE
    shape = (PERIOD, VOCAB_SIZE)
    ranked = (rng.integers(TOPIC_SIZE, size=shape)[..., None] + 13 * np.arange(9)) % TOPIC_SIZE
    ranked += topics[:, None] * TOPIC_SIZE
    first = rng.beta(*np.array([_FIRST_CHOICE_BETA[topic] for topic in topics]).T, size=shape).clip(0.15, 0.9999)
    probs, left = [first], 1 - first
    for _ in range(7):
        probs.append(np.minimum(probs[-1] * 0.95, left * 0.4))
        left = left - probs[-1]
    probs = np.stack(probs, axis=-1)
    rank = (rng.random(shape)[..., None] > probs.cumsum(-1) * 0.97).sum(-1)  # the draft is a little too sure
    rank[:, topics == HOPELESS] = 8
    return ranked[..., :8], probs, np.take_along_axis(ranked, rank[..., None], -1)[..., 0]


DRAFT_TOKENS, DRAFT_PROBS, TRUTH = _build_tables()
OBSCURITY = np.random.default_rng(1).random(TRUTH.shape)


class SimulatedChannel:
    """To a draft on another device. A call is worked out at once, and its answers are held until they are due."""

    def __init__(self, simulation, service, hop):
        self._simulation, self.service, self._one_way = simulation, service, hop / 2
        self._free_at, self._answers = 0.0, deque()
        self.calls, self.delay, self.is_broken = [], 0.0, False

    def send(self, call, timeout):
        if self.is_broken:
            raise ConnectionError("broken on purpose")
        simulation, sent = self._simulation, self._simulation.now
        self.calls.append(call)
        simulation.now = max(self._free_at, sent + self._one_way) + self.delay
        for answer in self.service.answer(self, pickle.loads(pickle.dumps(call)), sent + self._one_way, lambda: False):
            self._answers.append((simulation.now + self._one_way, pickle.dumps(answer)))
        self._free_at, simulation.now = simulation.now, sent

    def receive(self, timeout):
        simulation = self._simulation
        if self._answers and self._answers[0][0] <= simulation.now + timeout:
            due, answer = self._answers.popleft()
            simulation.now = max(simulation.now, due)
            return pickle.loads(answer)
        simulation.now += timeout
        return None

    def close(self):
        self.service.forget(self)


class Simulation:
    def __init__(self, machine, noise=0.03, count_real_time=False, split=False, rivals=()):
        """With `count_real_time`, the clock runs on while the engine's own Python does. If `split`, call `bind`."""
        self.now, self.machine, self._noise, self._rng = 0.0, machine, noise, np.random.default_rng(0)
        self.draft_passes = []
        target = SimpleNamespace(execute=self._run_target, compact_kv=lambda *_: None)
        draft = SimpleNamespace(execute=self._run_draft, compact_kv=lambda *_: None)
        self.drafters = drafters = {
            "lookup": NgramDrafter(1024),
            "model": ModelDrafter(draft, BlockManager(NUM_BLOCKS), 8192, *[VOCAB_SIZE] * 2),
        }
        self._hop_is_paid = True
        costs = [self._profile(target, machine.target), self._profile(draft, machine.draft)]
        self._draft, self._draft_cost, draft_costs = draft, costs[1], {"lookup": None, "model": costs[1]}
        for rival in rivals:
            runner = SimpleNamespace(execute=partial(self._run_rival, rival), compact_kv=lambda *_: None)
            drafters[rival.name] = ModelDrafter(runner, BlockManager(NUM_BLOCKS), 8192, *[VOCAB_SIZE] * 2)
            draft_costs[rival.name] = self._profile(runner, rival.speed(machine))
        self.remote = RemoteDrafter(DEADLINE, lambda: self.now) if split else None
        if self.remote:
            del drafters["model"], draft_costs["model"]
            self.remote.attach(frozenset({"target's"}), drafters, draft_costs)
        self.controller = Controller(costs[0], draft_costs)
        info = EngineInfo("table", None, machine.device, "", 8192, VOCAB_SIZE, NUM_BLOCKS * 16, 0, (*drafters,), "base")
        tokenizer = SimpleNamespace(token_bytes=lambda token: b"x", control_tokens=(), special_markers={})
        clock = (lambda: self.now + time.perf_counter()) if count_real_time else (lambda: self.now)
        parts = EngineParts(
            EngineConfig(),
            info,
            tokenizer,
            frozenset(),
            target,
            BlockManager(NUM_BLOCKS),
            drafters,
            self.controller,
            DraftStore({}, None, None),
            self.remote,
            clock,
        )
        self.engine = Engine.from_parts(parts)

    def bind(self, hop, processor="draft's"):
        """To a new draft replica."""
        drafter = ModelDrafter(self._draft, BlockManager(NUM_BLOCKS), 8192, VOCAB_SIZE, VOCAB_SIZE)
        service = DraftServer(drafter, self._draft_cost, None, frozenset({processor}), lambda: self.now)
        channel = SimulatedChannel(self, service, hop)
        self.remote.bind(channel, pickle.loads(pickle.dumps(service.handshake("simulated"))))
        return channel

    def add(self, seed, speculation="auto", topic=ORDINARY, prompt_length=100, max_tokens=None):
        rng = np.random.default_rng(seed)
        prompt = (topic * TOPIC_SIZE + rng.integers(TOPIC_SIZE, size=prompt_length)).tolist()
        max_tokens = max_tokens or int(rng.integers(48, 144))
        options = SamplingParams(temperature=0, max_tokens=max_tokens, speculation=speculation, store=False)
        return self.engine.add_request(prompt, options)

    def finished(self):
        return [output for output in self.engine.step() if output.finish_reason]

    def closed_loop(self, clients, count, first_seed=0, **options):
        """Returns the seconds that `count` requests take, and their last outputs."""
        started, outputs, num_sent = self.now, [], 0
        while len(outputs) < count:
            while num_sent < count and num_sent - len(outputs) < clients:
                self.add(first_seed + num_sent, **options)
                num_sent += 1
            outputs += self.finished()
        return self.now - started, outputs

    def open_loop(self, arrivals, **options):
        """Returns the requests' latencies, in the order that they arrived."""
        pending, arrived, latencies = [(self.now + at, seed) for seed, at in enumerate(arrivals)][::-1], {}, {}
        while pending or self.engine.has_work:
            if not self.engine.has_work:
                self.now = max(self.now, pending[-1][0])
            while pending and pending[-1][0] <= self.now:
                at, seed = pending.pop()
                arrived[self.add(seed, **options)] = at
            latencies |= {output.request_id: self.now - arrived[output.request_id] for output in self.finished()}
        return [latencies[request_id] for request_id in arrived]

    def _profile(self, runner, speed):
        # As on real hardware, attention starts from a rough estimate and the round trip is unknown.
        curve = measure_curve(runner, 8192, lambda: self.now)
        per_pair = max(speed.per_pair * 0.7, speed.per_slot / 100)
        return CostModel(curve, speed.per_slot * 1.4, per_pair, has_call_overhead=speed is self.machine.draft)

    def _pass(self, sequences, speed):
        shape = BatchShape.of_sequences(sequences)
        self.now += speed(shape) * self._rng.lognormal(0, self._noise)
        for sequence in sequences:
            rows = slice(len(sequence.tokens) - sequence.num_logits, None)
            where = np.array(sequence.positions()[rows], int) % PERIOD, np.array(sequence.tokens[rows], int)
            yield where, np.full((sequence.num_logits, VOCAB_SIZE), -30, np.float32)

    def _run_target(self, sequences):
        self._hop_is_paid = False
        results = list(self._pass(sequences, self.machine.target))
        for where, logits in results:
            logits[np.arange(len(logits)), TRUTH[where]] = 0
        return [logits for _, logits in results]

    def _run_draft(self, sequences):
        self.now += 0 if self._hop_is_paid or not hasattr(self, "engine") else self.machine.hop
        self._hop_is_paid = True
        self.draft_passes.append(sum(len(sequence.tokens) for sequence in sequences))
        return [_draft_logits(where, logits) for where, logits in self._pass(sequences, self.machine.draft)]

    def _run_rival(self, rival, sequences):
        results = []
        for where, logits in self._pass(sequences, rival.speed(self.machine)):
            is_lost = OBSCURITY[where] < np.array(rival.lost_share)[where[1] // TOPIC_SIZE]
            results.append(_draft_logits(((where[0] + is_lost) % PERIOD, where[1]), logits))
        return results


def _draft_logits(where, logits):
    logits[:] = np.log(np.maximum(1 - DRAFT_PROBS[where].sum(1, keepdims=True), 1e-9) / VOCAB_SIZE)
    np.put_along_axis(logits, DRAFT_TOKENS[where], np.log(DRAFT_PROBS[where]), 1)
    return logits
