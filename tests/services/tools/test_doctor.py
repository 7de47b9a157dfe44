import json
import re
from dataclasses import replace
from itertools import count, product
from types import SimpleNamespace

import numpy as np
import pytest

from outrider.config import EngineConfig
from outrider.models.checkpoint import Checkpoint
from outrider.trace import Trace
from outrider_learning.training.evaluate import DraftLogits
from outrider_services.tools.bench.workload import read_workload
from outrider_services.tools.doctor import report
from outrider_services.tools.doctor.agreement import measure_agreement
from outrider_services.tools.doctor.examination import Examiner
from outrider_services.tools.doctor.forecast import Forecaster
from outrider_services.tools.doctor.verdict import judge
from tests import tiny
from tests.engine.models.quantized.archive import extract
from tests.engine.rig import native_backends
from tests.engine.speculative.simulator import CPU, Simulation, Speed
from tests.heads import write_own_head
from tests.mtp_layers import write_with_mtp
from tests.services.rig import outrider


@pytest.fixture
def prompts(tmp_path):
    parts = [{"type": "text", "text": "Count to ten."}]
    batched = {"custom_id": "a", "body": {"messages": [{"role": "user", "content": parts, "weight": 0}], "n": 2}}
    (tmp_path / "prompts.jsonl").write_text(f'"Why is the sky blue?"\n{json.dumps(batched)}\n')
    return tmp_path / "prompts.jsonl"


@pytest.mark.full
def test_a_targets_own_mtp_layer_is_examined_by_default(tmp_path, prompts):
    target = write_with_mtp(tmp_path / "target")
    printed = outrider(None, "doctor", "--target", target, "--workload", prompts, "--max-tokens", "8", "--json")
    [found] = json.JSONDecoder().raw_decode(printed)[0]["drafts"]
    assert (found["draft"], found["problem"], found["changed_lines"]) == ("mtp", None, [])
    assert found["agreement"]["kl"] > 0


def test_agreement_matches_an_enumeration():
    target, draft = np.array([0.5, 0.3, 0.1, 0.06, 0.04]), np.array([0.02, 0.08, 0.3, 0.59, 0.01])
    trace = Trace(np.zeros(2, int), np.arange(5)[None], np.log(target)[None], np.zeros(1), 1.0, "")
    found = measure_agreement([DraftLogits(np.log(draft, dtype=np.float32)[None], trace)], 1.0)

    draws = list(product(range(5), repeat=4))
    offered = [sum(draft[list(drawn)].prod() for drawn in draws if token in drawn) for token in range(5)]
    assert found.top == {1: 0, 2: 0, 4: 1}
    expected = (
        (target * np.log(target / draft)).sum(),
        np.minimum(target, draft).sum(),
        np.minimum(target, offered).sum(),
    )
    assert (found.kl, found.acceptance, found.candidates_bound) == pytest.approx(expected, abs=2e-3)


def steady_rate(clients, **options):
    """Tokens a second while every client has a request, which the end of a closed loop would not give."""
    simulation, seeds, running = Simulation(CPU), count(), 0
    started = simulation.now
    for _ in range(256 + 1024 // clients):
        for _ in range(clients - running):
            simulation.add(next(seeds), **options)
        running = clients - len(simulation.finished())
    return simulation.engine.stats()["completion_tokens"] / (simulation.now - started)


@pytest.mark.parametrize(
    ("length", "clients"),
    [(2, 8), *(pytest.param(*case, marks=pytest.mark.full) for case in [(1, 1), (3, 1), (6, 1), (4, 32)])],
)
def test_one_long_chain_predicts_other_lengths_and_loads(length, clients):
    options = {"prompt_length": 8, "max_tokens": 128}
    probe = Simulation(CPU)
    probe.closed_loop(1, 16, speculation=8, **options)
    predicted = Forecaster(probe.engine.stats(), "model", 16, 72).speed_up(length, clients)

    plain, drafted = (steady_rate(clients, speculation=one, **options) for one in (0, length))
    assert predicted == pytest.approx(drafted / plain, rel=0.15)


def forecast_under_stalls(machine, stall):
    """Other processes take the core about five times for each second of work."""
    probe, rng = Simulation(machine), np.random.default_rng(0)
    run = probe.device.run
    probe.device.run = lambda seconds: run(seconds + stall * (rng.random() < 5 * seconds))
    probe.closed_loop(1, 8, speculation=8, prompt_length=60, max_tokens=64)
    return Forecaster(probe.engine.stats(), "model", 8, 92).forecast()


def test_stalls_do_not_hide_a_gain_and_the_verdict_gives_its_figures():
    machine = replace(CPU, target=Speed(0.02, 0.0011, 1e-6, 2e-7))
    calm, busy = (forecast_under_stalls(machine, stall) for stall in (0, 0.3))
    assert busy.length > 0 and busy.speed_up == pytest.approx(calm.speed_up, rel=0.1)
    assert judge(calm, 0).advice == "use it" and "busy" not in judge(calm, 0).reason
    assert "waited 40% of the time" in judge(busy, 0.4).reason

    costly = forecast_under_stalls(replace(CPU, target=CPU.draft), 0)
    verdict = judge(costly, 0)
    assert (costly.length, verdict.advice) == (0, "no clear gain")
    assert costly.best_chain.drafting > 0.8 and f"{costly.best_chain.drafting:.2f} to draft" in verdict.reason


def test_drafts_are_checked_measured_and_ranked(tmp_path, target, noisy_draft, wrong_draft, prompts):
    foreign = tiny.save(tiny.build_model(), tmp_path / "foreign", swap=(65, 66))
    short = tiny.write_checkpoint(tmp_path / "short", max_position_embeddings=32)
    head = write_own_head(tmp_path / "head", "mtp", target)
    drafts = [*map(str, (foreign, wrong_draft, noisy_draft, short, head)), "eagle", "self", "lookup"]
    flags = [f"--draft={draft}" for draft in drafts]
    printed = outrider(None, "doctor", "--target", target, *flags, "--workload", prompts, "--json", status=1)
    ranked = json.JSONDecoder().raw_decode(printed)[0]["drafts"]
    found = {one["draft"].rpartition("/")[2].rstrip("0123456789"): one for one in ranked}

    assert "different tokenizer" in found["foreign"]["problem"] and "no weights" in found["eagle"]["problem"]
    assert [found[name]["verdict"]["advice"] for name in ("foreign", "wrong")] == ["do not use it", "no clear gain"]
    assert "only the last 32" in found["short"]["context"]
    assert found["wrong"]["agreement"]["top"]["4"] == found["wrong"]["forecast"]["length"] == 0
    assert 0.2 < found["noisy"]["agreement"]["top"]["1"] < found["noisy"]["agreement"]["top"]["4"]
    assert 30 > found["head"]["agreement"]["kl"] > found["noisy"]["agreement"]["kl"] > 0
    speed_ups = [one["forecast"]["speed_up"] for one in ranked[:-2]]
    assert speed_ups == sorted(speed_ups, reverse=True) and not any(one["changed_lines"] for one in ranked)


@pytest.mark.full
def test_quantized_checkpoints_are_examined(tmp_path, prompts):
    cases = extract(tmp_path / "cases")
    flags = ["--target", cases / "compressed-w8a8", "--draft", cases / "autogptq-desc-act", "--workload", prompts]
    [found] = json.JSONDecoder().raw_decode(outrider(None, "doctor", *flags, "--json"))[0]["drafts"]
    assert found["agreement"]["top"]["4"] > 0.5 and not found["changed_lines"]


@native_backends
def test_memory_is_that_of_the_rounded_weights(monkeypatch, target, backend):
    monkeypatch.setenv("OUTRIDER_KERNELS", backend)
    monkeypatch.setattr("outrider_services.tools.doctor.examination.GIB", 1)
    engine = SimpleNamespace(info=SimpleNamespace(kv_cache_bytes=1, kv_cache_tokens=1, max_model_len=1))

    def measure(**options):
        examiner = Examiner(target, [], 1, 0.0, EngineConfig(device="cpu", dtype="bfloat16", **options))
        return np.array(re.findall(r"[\d.]+", examiner._describe_memory(engine, Checkpoint(target), 0))[:2], float)

    assert (measure(quantize="int8", draft_precision="auto") < measure(draft_precision="exact")).all()


def test_a_changed_reply_is_reported(monkeypatch, capsys, target, wrong_draft, prompts):
    def accept_all(tree, draw):
        return list(range(len(tree))), draw(len(tree) - 1)

    monkeypatch.setattr("outrider.sampling.verify.verify_coupled", accept_all)
    examiner = Examiner(
        str(target), read_workload(prompts, is_timed=False), 12, 0, EngineConfig(device="cpu", threads=1)
    )
    report.print_report([examiner.examine(str(wrong_draft), lambda: None)], 0)

    printed = capsys.readouterr().out
    assert "CHANGED for the prompts on lines 1, 2" in printed and f"Verdict on {wrong_draft}: " in printed
