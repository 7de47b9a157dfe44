"""The profile and the controller on a mixture of experts, where each further token reads more weights."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from outrider.core.batch import BatchShape
from outrider.models.config import DeltaNetSpec, LayerSpec, ModelConfig, MoeSpec
from outrider.speculative import profiler
from outrider.speculative.goodput.cost_model import KNOTS
from tests.engine.speculative.simulator import EASY, HARD, ORDINARY, Machine, Simulation, Speed


@dataclass(frozen=True)
class MixtureSpeed(Speed):
    """`memory` is one token's. Tokens choose their experts independently."""

    chosen_share: float = 1.0  # of the experts
    expert_share: float = 0.0  # of the weights that one token reads

    @property
    def max_reads(self):
        return 1 + self.expert_share * (1 / self.chosen_share - 1)

    def __call__(self, shape):
        reads = (1 - (1 - self.chosen_share) ** shape.num_tokens) / self.chosen_share
        memory = self.memory * (1 + self.expert_share * (reads - 1))
        return Speed(memory, self.per_token, self.per_slot, self.per_pair, self.corner)(shape)


# The dense machines' speeds, scaled to the weights of Granite 3.1 1B-A400M and of Qwen3-30B-A3B.
GRANITE = Machine(
    MixtureSpeed(0.022, 0.0012, 1.3e-6, 2e-7, 6, 8 / 32, 0.7), Speed(0.0044, 5.5e-4, 4e-7, 2e-7, 2), "cpu"
)
QWEN = Machine(MixtureSpeed(0.004, 1e-5, 4e-8, 0, 1, 8 / 128, 0.45), Speed(4.5e-4, 1e-6, 2e-9, corner=1), "cuda")
LAYER = LayerSpec(num_heads=4, num_kv_heads=2, head_dim=8, intermediate_size=8, attention_scale=1.0, rope=None)


def create_config(*layers):
    return ModelConfig(vocab_size=200, hidden_size=10, max_positions=64, norm_epsilon=1e-5, layers=layers)


@pytest.mark.parametrize(
    ("machine", "clients", "topic"),
    [
        pytest.param(machine, clients, topic, id=f"{machine.device}-{clients}-{topic}", marks=marks)
        for machine in (GRANITE, QWEN)
        for clients in (1, 4, 16)
        for topic in (ORDINARY, EASY, HARD)
        for marks in [[pytest.mark.full] * ((machine, clients, topic) != (GRANITE, 1, ORDINARY))]
    ],
)
def test_auto_is_within_3_percent_of_off_or_better(machine, clients, topic):
    def seconds(speculation):
        return Simulation(machine).closed_loop(clients, 4 * clients + 2, speculation=speculation, topic=topic)[0]

    assert seconds("auto") <= (0.9 if topic == EASY else 1.03) * seconds("off")


@pytest.mark.parametrize("encode", [lambda text: list(text.encode()), None], ids=["tokenizer", "draft replica"])
def test_the_profile_runs_varied_tokens_until_the_curve_has_flattened(encode, monkeypatch):
    clock, passes = SimpleNamespace(now=0.0), []

    def execute(sequences, width):
        passes.append([token for each in sequences for token in each.tokens])
        clock.now += QWEN.target(BatchShape(len(passes[-1]), 0, 0))

    monkeypatch.setattr(profiler, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    config = create_config(replace(LAYER, moe=MoeSpec(num_experts=128, top_k=8, intermediate_size=15)))
    cost = profiler.Profiler("", 64, None, (), encode).profile(
        SimpleNamespace(execute=execute), config, 8000, "", is_drafter=False
    )
    assert all(len(set(tokens[:8])) >= min(len(tokens), 8) - 1 and max(tokens) < 200 for tokens in passes)
    for num_tokens, seconds in zip(KNOTS[:-2], cost.curve, strict=False):
        assert seconds == pytest.approx(QWEN.target(BatchShape(num_tokens, 0, 0)))


def test_a_delta_net_layer_adds_no_cost_for_the_context():
    hybrid = create_config(LAYER, replace(LAYER, delta_net=DeltaNetSpec(1, 1, 8, 8, 4)))
    ours, one_layer = (
        profiler.initial_cost(list(KNOTS), config, 1000, has_call_overhead=False)
        for config in (hybrid, create_config(LAYER))
    )
    assert (ours.per_slot, ours.per_pair) == (one_layer.per_slot, one_layer.per_pair)
