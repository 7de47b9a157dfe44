"""A replay against the live engine, and what it may remember."""

import gc
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from outrider.kernels.select import choose_backend
from outrider.models.checkpoint import Checkpoint
from outrider.outputs import join_outputs
from outrider.runner.model_runner import LocalModelRunner
from outrider_learning import gate
from outrider_learning.costs import Costs
from outrider_learning.replay.noise import draw_noise
from outrider_learning.replay.replayer import Arm, Replayer, Weights
from outrider_learning.storage.hidden_states import cut_to_features
from outrider_learning.training.judge import Judge
from outrider_learning.training.recipes import open_recipe
from tests.architectures import write_architecture
from tests.engine.rig import create_engine, params, run_to_end
from tests.heads import write_eagle
from tests.learning.rig import COSTS, bases_of, random_prompts, random_record, record_of, training_of


def recipe_of(storage, target, draft):
    training = training_of(draft, target)
    backend = choose_backend(training.runtime.engine_config, Checkpoint(target).dtype)
    return open_recipe(next(iter(bases_of(draft))), backend, storage, training)


def replayer_of(storage, target, draft, costs=COSTS, memory=()):
    return Replayer(recipe_of(storage, target, draft).for_replay(), costs, memory)


def serve_in_turn(target, draft, count, **options):
    """Returns the engine's costs, and each request's record and its steps after the first token."""
    engine, records, steps = create_engine(target, draft, draft_precision="auto"), [], []
    for seed, prompt in enumerate(random_prompts(count)):
        engine.add_request(
            prompt, params(max_tokens=48, logprobs=None, seed=seed, **options), trace=True, features=True
        )
        [output] = map(join_outputs, run_to_end(engine).values())
        records.append(record_of(cut_to_features(output.trace) if output.trace.features else output.trace))
        steps.append(output.speculation.steps - 1)
    return Costs.read(engine.stats()["controller"]), records, steps


@pytest.mark.parametrize("drafter", ["model", "eagle", pytest.param("qwen3.5", marks=pytest.mark.full)])
def test_a_replay_takes_the_steps_that_the_live_engine_took(storage, tmp_path, deep_target, target, student, drafter):
    if drafter == "qwen3.5":  # its cache has pools
        target = student = write_architecture(tmp_path / "hybrid", drafter)
    target, draft = (deep_target, write_eagle(tmp_path / "head")) if drafter == "eagle" else (target, student)
    costs, records, steps = serve_in_turn(target, draft, 8)
    replayed = replayer_of(storage, target, draft, costs, records).replay(Arm(), records)
    assert [each.tokens for each in replayed] == [47] * 8
    assert sum(each.steps for each in replayed) == pytest.approx(sum(steps), rel=0.03)


def test_sampled_replies_replay_as_well_as_they_were_served(storage, target):
    """The target as its own draft is nearly always right, but only with the noise that gave the logged tokens."""
    costs, records, steps = serve_in_turn(target, target, 6, temperature=0.5)
    replayer = replayer_of(storage, target, target, costs)
    assert sum(each.steps for each in replayer.replay(Arm(), records)) < 1.5 * sum(steps)
    as_greedy = [replace(record, id=f"{record.id}!", trace=replace(record.trace, temperature=0)) for record in records]
    assert sum(each.steps for each in replayer.replay(Arm(), as_greedy)) > 2 * sum(steps)


def test_the_noise_of_a_logged_token_is_gumbel_noise_under_which_it_is_drawn():
    rng, probs, count = np.random.default_rng(0), np.array([0.6, 0.3, 0.1]), 2000
    tokens = np.append(0, rng.choice(3, count, p=probs))
    top = {"top_ids": np.tile([0, 1, 2], (count, 1)), "top_logprobs": np.tile(2 * np.log(probs), (count, 1))}
    trace = replace(random_record(reply=count).trace, tokens=tokens, temperature=2.0, **top)
    noise = np.array([draw_noise(trace, index, 7, 4) for index in range(count)]) / 2
    assert ((np.log(probs) + noise[:, :3]).argmax(1) == tokens[1:]).all()
    np.testing.assert_allclose(noise.mean(0), np.euler_gamma, atol=0.1)
    np.testing.assert_allclose(noise.std(0), np.pi / 6**0.5, atol=0.1)


def test_a_reply_sees_only_the_earlier_replies_of_its_own_scope(storage, target):
    record = random_record(reply=40, vocab_size=250, created=100.0)

    def count_steps(*memory):
        [result] = replayer_of(storage, target, target, memory=memory).replay(Arm(drafts=False), [record])
        return result.steps

    def copy(**fields):
        return replace(record, id="copy", **{"created": 99.0} | fields)

    salted = copy(trace=replace(record.trace, salt_digest=b"s" * 32))
    assert count_steps(record, copy(created=100.0), copy(created=101.0), copy(tenant="bob"), salted) == 39
    assert count_steps(record, copy()) < 8


def test_a_replay_does_not_know_the_length_of_a_reply_that_an_end_token_of_the_vocabulary_ended(storage, target):
    """Drafts then run past the reply's end, as they did live, and cost time."""
    record, drafter = random_record(reply=6, vocab_size=250), recipe_of(storage, target, target).for_replay()
    cut, stopped = (
        Replayer(drafter, COSTS, [], end_tokens=frozenset(ends)).replay(Arm(), [record])[0]
        for ends in ([], record.trace.tokens[-1:].tolist())
    )
    assert cut.tokens == stopped.tokens and cut.seconds < stopped.seconds


def test_each_arm_runs_its_own_weights_and_plain_decoding_takes_a_step_for_each_token(
    storage, target, student, traffic
):
    replayer, records = replayer_of(storage, target, student), traffic[:4]
    arms = Arm(), Arm({"model": Weights("v1", target, ["default"])})
    base, perfect = (sum(each.seconds for each in replayer.replay(arm, records)) for arm in arms)
    plain = replayer.replay_plain(records)
    assert [(each.tokens, each.steps) for each in plain] == [(63, 63)] * 4
    assert plain[0].seconds == pytest.approx(63 * 0.101, rel=1e-3)
    assert 1.2 * perfect < base < 4 * plain[0].seconds


def test_a_replay_frees_its_weights_without_the_garbage_collector(storage, target, student, monkeypatch):
    decoders, load = [], LocalModelRunner._load

    def load_and_note(runner, *arguments, **options):
        load(runner, *arguments, **options)
        decoders.append(weakref.ref(runner._decoder))

    monkeypatch.setattr(LocalModelRunner, "_load", load_and_note)
    replayer = replayer_of(storage, target, student)
    gc.disable()
    try:
        replayer.replay(Arm({"model": Weights("v1", target, ["default"])}), [random_record(vocab_size=250)])
        assert [decoder() for decoder in decoders] == [None, None]
    finally:
        gc.enable()


def test_a_draft_that_overflows_loses_although_it_cannot_be_replayed(storage, tmp_path, target, traffic):
    broken = shutil.copytree(target, tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    save_file(
        weights | {name: weights[name] * 1e30 for name in weights if "norm" in name}, broken / "model.safetensors"
    )
    judge = Judge(recipe_of(storage, target, target), COSTS, [], lambda done: None)
    comparison = judge.compare({"model": Weights("v1", broken, ["default"])}, {}, traffic[:4])
    assert (comparison.acceptance, comparison.speed, gate.clearly_loses(comparison)) == (0, None, True)
