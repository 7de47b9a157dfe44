"""The real engine on a simulated clock: its models are tables, and their passes take the time that a formula says.

A simulated GPU has a queue and a clock of its own, and pads its passes. The host's work takes the measured times.
"""

import random
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from outrider import Engine, SamplingParams
from outrider.builder import EngineParts
from outrider.config import EngineConfig
from outrider.core.batch import ForwardBatch, pad_size
from outrider.core.block_manager import BlockManager
from outrider.kernels.host.step import HostStepKernels
from outrider.outputs import EngineInfo
from outrider.runner.batch_limits import BATCH_LIMITS
from outrider.speculative.drafters.model_drafter import ModelDrafter
from outrider.speculative.drafters.ngram import NgramDrafter
from outrider.speculative.goodput.controller import Controller
from outrider.speculative.goodput.cost_model import CostModel
from outrider.speculative.profiler import measure_curve
from outrider.speculative.remote.client import RemoteDrafter
from outrider.speculative.remote.codec import decode, encode
from outrider.speculative.remote.server import DraftServer
from outrider.speculative.versions.store import DraftStore
from outrider.step.tables import TableWriter
from tests.engine.queued_kernels import QueuedKernels
from tests.engine.speculative.host_phases import HOST_SECONDS, wrap_phases

# A reply stays within one topic, a block of token ids, which decides how well the draft predicts it.
TOPIC_SIZE, PERIOD, NUM_BLOCKS, MAX_LENGTH = 128, 101, 16384, 8192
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
# With the draft that people have, Llama 1B: an eighth of the arithmetic, and a quarter of the KV cache.
H100_8B_1B = replace(H100_8B, draft=Speed(0.0012, 2.3e-6, 1.2e-8, corner=1), hop=0.0)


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


class SimulatedCpu(HostStepKernels):
    def __init__(self, simulation, num_rows):
        super().__init__(num_rows, MAX_LENGTH, VOCAB_SIZE, lambda: simulation.now)
        self._simulation = simulation

    def run(self, seconds):
        self._simulation.now += seconds


class SimulatedGpu(SimulatedCpu, QueuedKernels):
    free_at = busy_seconds = 0.0

    def run(self, seconds):
        self.free_at, self.busy_seconds = self.finish_time() + seconds, self.busy_seconds + seconds

    def finish_time(self):
        return max(self.free_at, self._simulation.now)

    def wait(self, mark):
        super().wait(mark)
        self._simulation.now = max(self._simulation.now, mark[1])


class TableRunner:
    """`logits_at` takes the positions and the tokens of the rows that need logits."""

    def __init__(self, simulation, device, speed, logits_at):
        self._simulation, self._device, self._speed, self._logits_at = simulation, device, speed, logits_at

    def submit(self, batch):
        self.run(getattr(self._device, "true_shape", batch.shape))
        return self._logits_at(
            self._device, batch.positions[batch.logit_rows] % PERIOD, batch.tokens[batch.logit_rows], batch
        )

    def copy_slots(self, sources, destinations):
        pass

    def execute(self, sequences, width):
        """For the profile."""
        shape = ForwardBatch.of(sequences).shape
        self.run(shape._replace(num_tokens=pad_size(self._device.padded_sizes, shape.num_tokens)))
        self._device.wait(self._device.mark())

    def run(self, shape):
        self._device.run(self._speed()(shape) * self._simulation.draw_noise())


class SimulatedChannel:
    """To a draft on another device. A call is worked out at once, and its answers are held until they are due."""

    def __init__(self, simulation, service, hop):
        self._simulation, self.service, self._one_way = simulation, service, hop / 2
        self._free_at, self._answers = 0.0, deque()
        self.calls, self.delay, self.is_broken = [], 0.0, False

    def send(self, message, timeout):
        if self.is_broken:
            raise ConnectionError("broken on purpose")
        self.work_out(message, self._simulation.now)

    def work_out(self, message, sent):
        simulation = self._simulation
        self.calls.append(call := decode(message))
        simulation.now = max(self._free_at, sent + self._one_way) + self.delay
        for answer in self.service.answer(self, call, sent + self._one_way, lambda: False):
            self._answers.append((simulation.now + self._one_way, encode(answer)))
        self._free_at, simulation.now = simulation.now, sent

    def receive(self, timeout):
        simulation = self._simulation
        if self._answers and self._answers[0][0] <= simulation.now + timeout:
            due, answer = self._answers.popleft()
            simulation.now = max(simulation.now, due)
            return answer
        simulation.now += timeout
        return None

    def close(self):
        self.service.forget(self)


class Simulation:
    def __init__(
        self,
        machine,
        noise=0.03,
        split=False,
        rivals=(),
        max_running=None,
        num_blocks=NUM_BLOCKS,
        overlap=True,
        counts_host=True,
    ):
        """If `split`, call `bind`."""
        self.now, self.machine, self._noise, self._random = 0.0, machine, noise, random.Random(0)
        self.draft_passes, self._hop_is_paid, self._num_blocks = [], True, num_blocks
        max_batch_tokens, default_running = BATCH_LIMITS[machine.device]
        self.device = device = self.create_device(max_running or default_running)
        target = self.create_runner(device, lambda: self.machine.target, self._target_logits)
        self.drafters, costs = {"lookup": NgramDrafter(1 << 16)}, {"lookup": None}
        self.drafters["model"], self._draft_cost = self._create_drafter(
            device, lambda: self.machine.draft, self._draft_logits
        )
        costs["model"] = self._draft_cost
        for rival in rivals:
            speed, logits_at = partial(rival.speed, machine), partial(_rival_logits, rival)
            self.drafters[rival.name], costs[rival.name] = self._create_drafter(device, speed, logits_at, False)
        self.remote = RemoteDrafter(DEADLINE, lambda: self.now) if split else None
        if self.remote:
            del self.drafters["model"], costs["model"]
            self.remote.attach(frozenset({"target's"}), self.drafters, costs)
        self.controller = Controller(self._profile(device, target, machine.target, False), costs, device.num_rows)
        sizes = MAX_LENGTH, VOCAB_SIZE, num_blocks * 16, 0
        self.engine = Engine.from_parts(
            EngineParts(
                EngineConfig(overlap=overlap),
                EngineInfo("table", None, machine.device, "", *sizes, (*self.drafters,), "base"),
                SimpleNamespace(token_bytes=lambda token: b"x", control_tokens=frozenset(), special_markers={}),
                frozenset(),
                target,
                device,
                BlockManager(num_blocks),
                TableWriter(device),
                max_batch_tokens,
                self.drafters,
                self.controller,
                DraftStore({}, None, None),
                self.remote,
            )
        )
        self._counts_host = counts_host
        wrap_phases(self.engine, self.run_phase)

    def create_device(self, num_rows):
        return (SimulatedGpu if self.machine.device == "cuda" else SimulatedCpu)(self, num_rows)

    def create_runner(self, device, speed, logits_at):
        return TableRunner(self, device, speed, logits_at)

    def run_phase(self, phase, count, work):
        fixed, each = HOST_SECONDS[phase]
        self.now += (fixed + each * count) * self._counts_host
        return work()

    def draw_noise(self):
        return self._random.lognormvariate(0, self._noise)

    def bind(self, hop, processor="draft's"):
        """To a new draft replica."""
        device = self.create_device(2 * self.device.num_rows)
        drafter, cost = self._create_drafter(device, lambda: self.machine.draft, self._draft_logits)
        service = DraftServer(drafter, device, MAX_LENGTH, cost, None, frozenset({processor}), lambda: self.now)
        wrap_phases(service, self.run_phase)
        channel = SimulatedChannel(self, service, hop)
        self.remote.bind(channel, decode(encode(service.handshake("simulated"))))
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

    def _create_drafter(self, device, speed, logits_at, has_call_overhead=True):
        runner = self.create_runner(device, speed, logits_at)
        cost = self._profile(device, runner, speed(), has_call_overhead)
        return ModelDrafter(runner, device, BlockManager(self._num_blocks), MAX_LENGTH, VOCAB_SIZE), cost

    def _profile(self, device, runner, speed, has_call_overhead):
        # As on real hardware, attention starts from a rough estimate and the round trip is unknown.
        curve = measure_curve(runner, MAX_LENGTH, lambda: self.now)
        per_pair = max(speed.per_pair * 0.7, speed.per_slot / 100)
        cost = CostModel(curve, speed.per_slot * 1.4, per_pair, has_call_overhead=has_call_overhead)
        cost.padded_sizes = device.padded_sizes
        return cost

    def _target_logits(self, device, positions, tokens, batch):
        self._hop_is_paid = False
        logits = np.full((len(tokens), VOCAB_SIZE), -30, np.float32)
        logits[np.arange(len(logits)), TRUTH[positions, tokens]] = 0
        return logits

    def _draft_logits(self, device, positions, tokens, batch):
        device.run(0 if self._hop_is_paid else self.machine.hop)
        self._hop_is_paid = True
        self.draft_passes.append(len(batch.tokens))
        return _table_logits(positions, tokens)


PLACEMENTS = {"colocated": None, "split, 0.3 ms": 0.0003, "split, 3 ms": 0.003}  # with the round trip


def tokens_per_second(machine, placement, clients, speculation):
    """In a closed loop, from a cold start."""
    simulation = Simulation(machine, split=PLACEMENTS[placement] is not None)
    if simulation.remote:
        simulation.bind(PLACEMENTS[placement])
    seconds, outputs = simulation.closed_loop(clients, max(10, 2 * clients), speculation=speculation)
    return sum(output.usage.completion_tokens for output in outputs) / seconds


def _rival_logits(rival, device, positions, tokens, batch):
    is_lost = OBSCURITY[positions, tokens] < np.array(rival.lost_share)[tokens // TOPIC_SIZE]
    return _table_logits((positions + is_lost) % PERIOD, tokens)


def _table_logits(positions, tokens):
    probs = DRAFT_PROBS[positions, tokens]
    logits = np.empty((len(tokens), VOCAB_SIZE), np.float32)
    logits[:] = np.log(np.maximum(1 - probs.sum(1, keepdims=True), 1e-9) / VOCAB_SIZE)
    logits[np.arange(len(tokens))[:, None], DRAFT_TOKENS[positions, tokens]] = np.log(probs)
    return logits
