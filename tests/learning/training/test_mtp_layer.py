"""Training a target's own MTP layer, and growing heads on the families that differ most from Llama."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from outrider.models.checkpoint import Checkpoint
from outrider.outputs import join_outputs
from outrider.speculative.heads.loading import open_head, open_head_folder
from outrider.speculative.heads.mtp_weights import MtpWeights
from outrider.speculative.registry import DRAFTERS
from outrider_learning.registry.checkpoints import CheckpointStore
from outrider_learning.storage.hidden_states import FeatureSink, cut_to_features
from outrider_learning.training.evaluate import run_draft_head, score
from outrider_learning.training.head_batch import HeadBatch
from outrider_learning.training.head_mtp import MtpNetwork, MtpStudent
from outrider_learning.training.head_student import HeadStudent
from outrider_services.tools.admin_client.vllm_option import describe_for_vllm
from tests.architectures import ARCHITECTURES, MULTIMODAL, write_architecture, write_multimodal
from tests.engine.rig import assert_same_reply, create_backend, create_engine, params, reply, run_to_end
from tests.learning.rig import random_prompts, record_of, serve_prompts
from tests.learning.training.test_heads import train
from tests.mtp_layers import mtp_logits, random_layer, write_with_mtp

full, CPU = pytest.mark.full, torch.device("cpu")


def log_replies(engine, count, length):
    for prompt in random_prompts(count):
        engine.add_request(
            prompt, params(max_tokens=length, logprobs=None, speculation="off"), trace=True, features=True
        )
    return [cut_to_features(join_outputs(outputs).trace) for outputs in run_to_end(engine).values()]


def learn_by_heart(student, trace, count, folder, learning_rate=1e-2):
    """Each batch is that one reply. `count` records decide how many there are."""
    records = [record_of(trace) for _ in range(count)]
    student.train(records, lambda _: iter([trace]), "forward-kl", learning_rate, lambda _: None)
    folder.mkdir(exist_ok=True)
    student.save(folder)


def predict(weights, target, traces):
    return list(run_draft_head(weights, create_backend("torch"), None, target.read_embedding(), traces))


@pytest.mark.parametrize("kind", [pytest.param("dense", marks=full), "experts", pytest.param("stacked", marks=full)])
def test_the_trainers_network_gives_the_logits_that_serve(tmp_path, kind):
    target = Checkpoint(write_with_mtp(tmp_path, kind, tie_word_embeddings=kind == "dense"))
    shipped, traces = MtpWeights(target), log_replies(create_engine(tmp_path, "mtp", dtype="float32"), 2, 9)
    weights = {key: shipped.read(key, *shape).float() for key, shape in shipped.head.shapes().items()}
    network = MtpNetwork(
        shipped, weights | {"lm_head.weight": target.read_output_layer().float()}, target.read_embedding()
    )
    batch = HeadBatch(traces, shipped.head.aux_layers, CPU)
    logits = list(network.logits(batch, [batch.step(index) for index in range(3)]))

    served = np.concatenate([each.logits for each in predict(shipped, target, traces)])
    np.testing.assert_allclose(logits[0][: len(served)], served, atol=1e-4)
    tokens, known = traces[1].tokens.tolist(), 3  # of the second request's reply
    query, end = 8 + known - 1, traces[1].num_prompt_tokens + known
    for index in range(3):
        expected = mtp_logits(random_layer(kind), tmp_path, tokens[:end], tokens[end : end + index])
        np.testing.assert_allclose(logits[index][query], expected, atol=0.03)


def test_a_short_training_raises_acceptance_and_swaps_in(tmp_path):
    target = Checkpoint(write_with_mtp(tmp_path / "target", "stacked"))
    engine, prompt = create_engine(target.folder, "mtp", dtype="float32"), random_prompts(1)[0]
    [trace] = log_replies(engine, 1, 12)
    learn_by_heart(MtpStudent(MtpWeights(target), target, CPU), trace, 450, tmp_path)
    engine.swap_draft(engine.load_draft(tmp_path, "v1"))
    chain = {"drafter": "mtp", "length": 2}
    after, base = (reply(engine, prompt, max_tokens=12, speculation=chain | more) for more in ({}, {"version": "base"}))

    assert_same_reply(engine, after, base)
    assert base.speculation.drafted and after.speculation.accepted > base.speculation.accepted + 3


@full
@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_a_job_improves_on_the_shipped_layer_and_its_version_swaps_in(tmp_path, storage, kind):
    target = write_with_mtp(tmp_path / "target", kind, is_forgetful=True)
    FeatureSink(storage).append(records := serve_prompts(target, "mtp", 80))
    result = train(storage, target, "mtp", records, learning_rate=2e-2)
    assert result.error is None and result.comparison.gain > 0.2

    engine, prompt, chain = create_engine(target, "mtp"), random_prompts(1)[0], {"drafter": "mtp", "length": 2}
    before = reply(engine, prompt, speculation=chain)
    with CheckpointStore(storage).fetch(result.stored, storage.downloads) as folder:
        engine.swap_draft(engine.load_draft(folder, "v1"))
        stored = load_file(folder / "model.safetensors")
        assert "the target's MTP layer, trained further" in describe_for_vllm(folder, None)
    after, base = (reply(engine, prompt, speculation=chain | more) for more in ({}, {"version": "base"}))
    assert stored.keys() == {key for key in random_layer(kind) if ".experts." not in key}
    assert (after.speculation.draft_version, base.speculation.accepted) == ("v1", before.speculation.accepted)
    assert after.speculation.accepted > before.speculation.accepted + 3
    assert_same_reply(engine, after, before)


@full
def test_a_job_starts_from_the_shipped_weights(tmp_path):
    target = Checkpoint(write_with_mtp(tmp_path / "target", "stacked"))
    traces = log_replies(create_engine(target.folder, "mtp", dtype="float32"), 1, 9)
    learn_by_heart(MtpStudent(MtpWeights(target), target, CPU), traces[0], 1, tmp_path, 1e-12)

    shipped = random_layer("stacked")
    assert all(torch.equal(value, shipped[key]) for key, value in load_file(tmp_path / "model.safetensors").items())


@pytest.mark.parametrize(
    ("name", "drafters"),
    [
        ("gemma3", ["eagle"]),
        *(
            pytest.param(name, ["eagle", "mtp", "medusa"], marks=full)
            for name in [*ARCHITECTURES, *(f"multimodal {name}" for name in MULTIMODAL)]
        ),
    ],
)
def test_heads_are_grown_on_every_family(tmp_path, name, drafters):
    write = write_multimodal if " " in name else write_architecture
    target = Checkpoint(write(tmp_path / "target", name.split()[-1]))
    engine = create_engine(target.folder, drafters, dtype="float32")
    traces, prompt = log_replies(engine, 1, 24), random_prompts(1)[0]
    plain = reply(engine, prompt, speculation="off")
    for drafter in drafters:
        random.seed(0)
        torch.manual_seed(0)
        student = HeadStudent(open_head(drafter, None, target, DRAFTERS[drafter].design_head), target, CPU)
        learn_by_heart(student, traces[0], 84, folder := tmp_path / drafter, 3e-3)
        engine.swap_draft(engine.load_draft(folder, "v1", lineage=drafter))
        drafted = reply(engine, prompt, speculation={"drafter": drafter, "length": 1})

        assert_same_reply(engine, drafted, plain)
        assert score(predict(open_head_folder(folder, target), target, traces), lambda: None).accepted > 0.6 * 23
        assert drafted.speculation.accepted >= 7, drafter  # of 11
