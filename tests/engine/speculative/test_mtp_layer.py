"""The MTP layer that a Qwen3.5 checkpoint ships, against a plain implementation of its published formula."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from outrider import StartupError
from outrider.models.checkpoint import Checkpoint
from outrider.models.mtp_layout import ships_mtp_layer
from outrider.models.sharding import Shard
from outrider.outputs import join_outputs
from outrider.speculative.heads.mtp_weights import MtpWeights
from outrider.tree import ROOT
from tests import tiny
from tests.architectures import write_multimodal
from tests.engine.rig import PROMPT, assert_same_reply, create_engine, params, record_drafts, reply, run_to_end
from tests.engine.runner.test_tensor_parallel import RANK, run_two_ranks
from tests.mtp_layers import LAYER, change_tensors, mtp_logits, random_layer, write_version, write_with_mtp

full = pytest.mark.full


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return write_with_mtp(tmp_path_factory.mktemp("shipped"), "experts")


@pytest.fixture
def own_copy(shipped, tmp_path):
    return shutil.copytree(shipped, tmp_path / "copy")


def draft_trees(engine, speculation=()):
    """Returns each node that got children, as its context and path, its children's logprobs, and all rows of logits."""
    drafter, rows = engine._speculator._drafters["mtp"], []
    forward = drafter._forward

    def recording(*arguments, **options):
        logits, vocabulary = forward(*arguments, **options)
        rows.extend(torch.tensor(np.array(logits)[:, : tiny.VOCAB_SIZE]))
        return logits, vocabulary

    drafter._forward, seen = recording, record_drafts(engine, "mtp")
    output = reply(engine, max_tokens=6, speculation={"drafter": "mtp", "tree": [2, 2, 1]} | dict(speculation))
    drafter._forward = forward
    nodes = [
        (tokens, tree.tokens_to(parent), {tree.tokens[child]: tree.confidences[child] for child in children})
        for tokens, tree in seen
        for parent in range(ROOT, len(tree))
        if (children := tree.children(parent))
    ]
    assert_same_reply(engine, output, reply(engine, max_tokens=6, speculation="off"))
    assert {len(path) for _, path, _ in nodes} == {0, 1, 2}
    return nodes, torch.stack(rows)


def measure_errors(drafted, tensors, target, mistake=None, states=None):
    """For each depth: how far the nodes' logits are from the formula's, in the median and at most."""
    nodes, rows = drafted
    errors = {}
    for tokens, path, children in nodes:
        expected = mtp_logits(tensors, target, tokens, path, mistake, states)
        error, nearest = ((rows - expected).norm(dim=1) / expected.norm()).min(0)
        errors.setdefault(len(path), []).append(float(error))
        if mistake is None and error < 0.05:  # so that row is this node's
            assert list(children.values()) == pytest.approx(rows[nearest].softmax(0)[list(children)].tolist(), rel=0.01)
    return np.array([[np.median(errors[depth]), max(errors[depth])] for depth in range(3)]).T


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("dense", {"tie_word_embeddings": True}, marks=full),
        ("experts", {}),
        pytest.param("dense", {}, marks=full),
        pytest.param("stacked", {}, marks=full),
    ],
)
def test_logits_at_every_depth_are_those_of_the_published_formula(tmp_path, kind, options):
    target, tensors = write_with_mtp(tmp_path, kind, **options), random_layer(kind)
    engine = create_engine(target, "mtp", dtype="float32")
    drafted = draft_trees(engine)

    assert measure_errors(drafted, tensors, target).max() < 0.01  # hidden states are kept in bfloat16
    first_step = [node for node in drafted[0] if node[0] == drafted[0][0][0]], drafted[1]
    assert measure_errors(first_step, tensors, target, "state first")[0].min() > 0.5
    at_root, *deeper = measure_errors(first_step, tensors, target, "fed back before its norm")[0]
    assert at_root < 0.01 and min(deeper) > 0.1
    assert engine._speculator._drafters["mtp"].base._frozen.output_layer is engine._runner.output_layer


@full
@pytest.mark.parametrize("kind", ["dense", "stacked"])
@pytest.mark.parametrize("options", [{}, {"draft_precision": "auto"}, {"queued": True}], ids=str)
def test_the_default_kernels_stay_close_to_the_formula(tmp_path, kind, options):
    target = write_with_mtp(tmp_path, kind)
    engine = create_engine(target, "mtp", **options)
    if options.get("queued"):  # its steps overlap, so the host does not know a tree's context
        assert_same_reply(
            engine, output := reply(engine, speculation={"tree": [2, 2]}), reply(engine, speculation="off")
        )
        assert output.speculation.drafted > 60
        return
    # Rounding can send a few tokens to another expert. In the target, that changes every later hidden state.
    engine.add_request(PROMPT, params(max_tokens=6), trace=True, features=True)
    [[bits]] = (join_outputs(each).trace.features.by_layer.values() for each in run_to_end(engine).values())
    states = torch.tensor(bits).view(torch.bfloat16).float()
    assert measure_errors(draft_trees(engine), random_layer(kind), target, states=states)[0].max() < 0.03


@full
def test_a_version_serves_beside_the_shipped_layer_on_the_same_experts(shipped, tmp_path):
    base = random_layer("experts")
    learned = base | {key: value for key, value in random_layer("experts", 1).items() if ".experts." not in key}
    folder, engine = write_version(tmp_path, shipped, learned), create_engine(shipped, "mtp", dtype="float32")
    engine.swap_draft(engine.load_draft(folder, "v1"))
    drafter = engine._speculator._drafters["mtp"]

    assert drafter.runners[""]._frozen is drafter.base._frozen
    assert measure_errors(draft_trees(engine), learned, shipped)[0].max() < 0.01
    assert measure_errors(draft_trees(engine, {"version": "base"}), base, shipped)[0].max() < 0.01
    engine.swap_draft(engine.load_draft(None, "base"))
    assert measure_errors(draft_trees(engine), base, shipped)[0].max() < 0.01
    assert (
        measure_errors(draft_trees(create_engine(shipped, folder, dtype="float32")), learned, shipped)[0].max() < 0.01
    )


@full
def test_a_quantized_layer_in_a_file_of_its_own(own_copy):
    tensors, stored = random_layer("experts"), {}
    change_tensors(own_copy, dict.fromkeys(tensors))
    assert not ships_mtp_layer(own_copy)
    for key, value in tensors.items():
        stored[key] = value
        if key.endswith("_proj.weight"):
            stored[key], stored[f"{key}_scale_inv"] = (value * 64).to(torch.float8_e4m3fn), torch.full((1, 1), 1 / 64)
            tensors[key] = stored[key].float() / 64
    save_file(stored, own_copy / "model_mtp.safetensors")
    plain = shutil.copytree(own_copy, own_copy.with_name("plain"))
    tiny.edit_config(own_copy, quantization_config={"quant_method": "fp8", "weight_block_size": [256, 256]})

    drafted = draft_trees(create_engine(own_copy, "mtp", dtype="float32"))
    assert measure_errors(drafted, tensors, plain)[0].max() < 0.01


@full
@pytest.mark.parametrize("prefix", ["", "language_model.", "model.language_model."])
def test_a_multimodal_checkpoint_has_its_layer_read_whole_by_a_rank(tmp_path, prefix):
    tensors = random_layer("dense")
    change_tensors(write_multimodal(tmp_path, "qwen3_5"), {prefix + key: value for key, value in tensors.items()})
    weights = MtpWeights(Checkpoint(tmp_path, shard=Shard(0, 2)))

    assert ships_mtp_layer(tmp_path)
    assert all(torch.equal(weights.read(key, *shape), tensors[key]) for key, shape in weights.head.shapes().items())


@full
def test_two_ranks_draft_as_one_does(tmp_path, monkeypatch):
    target = write_with_mtp(tmp_path / "target", "experts")
    # The tree is wide, so that a random layer has some tokens accepted.
    script = RANK.replace("Engine(folder, folder", "Engine(folder, 'mtp'").replace("[3, 2, 2]", "[7, 1]")
    monkeypatch.setattr(
        "tests.engine.runner.test_tensor_parallel.RANK", script.replace("max_tokens=24", "max_tokens=160")
    )
    tokens, _, accepted = run_two_ranks(target, tmp_path / "meeting")

    alone = reply(create_engine(target, "mtp", dtype="float32"), max_tokens=160, speculation={"tree": [7, 1]})
    assert (tokens, accepted) == (alone.token_ids, alone.speculation.accepted) and accepted


@pytest.mark.parametrize("name", ["mtp.pre_fc_norm_hidden.weight", f"{LAYER}.mlp.experts.4.up_proj.weight"])
def test_a_part_of_the_layer_is_refused_by_the_missing_name(own_copy, name):
    change_tensors(own_copy, {name: None})
    with pytest.raises(StartupError, match=f"has no tensor {name} .* --draft none"):
        create_engine(own_copy, "mtp")


@full
def test_an_unknown_tensor_gets_a_warning_and_a_checkpoint_without_the_layer_grows_a_head(own_copy, caplog):
    MtpWeights(Checkpoint(change_tensors(own_copy, {"mtp.layers.1.input_layernorm.weight": torch.zeros(64)})))
    assert "does not use mtp.layers.1.input_layernorm.weight" in caplog.text

    change_tensors(own_copy, dict.fromkeys([*random_layer("experts"), "mtp.layers.1.input_layernorm.weight"]))
    engine = create_engine(own_copy, "mtp", dtype="float32")
    assert reply(engine, speculation={"drafter": "mtp", "length": 2}).speculation.drafted == 0


@pytest.mark.parametrize(
    ("fields", "tensors", "cause"),
    [
        ({"outrider_mtp_layer": 2}, {}, "later release"),
        ({"target_hidden_size": 128}, {}, "hidden_size is 128"),
        ({}, {"mtp.fc.bias": torch.zeros(64)}, "holds mtp.fc.bias"),
        pytest.param({}, {"mtp.norm.weight": torch.full((64,), torch.nan)}, "NaN", marks=full),
    ],
)
def test_a_version_that_does_not_fit_is_refused_by_name(shipped, tmp_path, fields, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        create_engine(
            shipped, write_version(tmp_path, shipped, random_layer("experts") | tensors, **fields), dtype="float32"
        )


def test_a_version_is_refused_on_another_family(shipped, target, tmp_path):
    folder = write_version(tmp_path, shipped, random_layer("experts"))
    assert "no model by itself" in json.loads((folder / "config.json").read_text())["description"]
    with pytest.raises(StartupError, match=r"needs a target of Qwen3\.5's architecture"):
        create_engine(target, folder)
