"""A GGUF model has the gguf package's values, and is computed as transformers computes them."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from outrider import StartupError
from outrider.model_files.generation_config import read_sampling_defaults
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf import tensors as gguf_tensors
from outrider.models.sharding import COLUMN_PARALLEL, ROW_PARALLEL, Shard
from outrider.models.weight_format import WeightFormat
from tests import tiny
from tests.engine.rig import NATIVE, PROMPT, assert_same_reply, create_engine, oracle_logits, reply
from tests.gguf_files import convert, describe, random_blocks, write, write_gguf

QUANTIZED_TYPES = [kind.name for kind in Type if hasattr(gguf.quants, kind.name) and kind != Type.BF16]
FORMATS = {name: name for name in ("Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0", "MXFP4")}
FORMATS |= {"Q3_K": "Q6_K", "IQ4_NL": "Q8_0"}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1, "initializer_range": 0.08}
MIXED = ("Q4_K", "Q6_K", "Q8_0", "Q5_K", "Q2_K", "Q5_0", "MXFP4", "Q4_0", "F16")
SCALED = {"rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}, "max_position_embeddings": 64}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "granite": ("granite", tiny.GRANITE),
    "smollm3": ("smollm3", tiny.SMOLLM3 | {"no_rope_layer_interval": 4}),
    "smollm3 with a pattern": ("smollm3", tiny.SMOLLM3),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("wide"), **WIDE)
    return describe(folder), convert(folder)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file with many types, and a folder with its values in float32."""
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("mixed"), attention_bias=True, **WIDE)
    return write_gguf(folder, tmp_path_factory.mktemp("file") / "mixed.gguf", MIXED), folder


def assert_matches_transformers(engine, folder):
    output = reply(engine)
    expected = torch.tensor(oracle_logits(folder, PROMPT + output.token_ids)[len(PROMPT) - 1 : -1]).log_softmax(1)
    assert output.token_ids == expected.argmax(1).tolist()
    np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected.amax(1), atol=1e-4)


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
def test_every_type_reads_as_exactly_the_packages_values(tmp_path, monkeypatch, wide, name):
    monkeypatch.setattr(gguf_tensors, "_WEIGHTS_AT_ONCE", 100 * 512)  # several pieces, of which the last is short
    blocks, module = random_blocks(Type[name], (256, 512)), "model.layers.0.mlp.down_proj"
    checkpoint = Checkpoint(
        write(tmp_path / "a.gguf", wide[0], wide[1] | {"blk.0.ffn_down.weight": (blocks, Type[name])})
    )
    weight, expected = checkpoint.read_linear(module, 256, 512, None), torch.tensor(gguf.dequantize(blocks, Type[name]))
    assert weight.format is WeightFormat(FORMATS.get(name, "dense"))
    assert checkpoint.matrices[module] == (256, 512, weight.format, weight.group_size, name)
    assert weight.dequantize().data.equal(expected)
    assert checkpoint.read(f"{module}.weight", 256, 512).equal(expected)
    assert checkpoint.dtype == torch.bfloat16


@pytest.mark.parametrize("case", FAMILIES)
def test_each_family_matches_transformers(tmp_path, case):
    family, settings = FAMILIES[case]
    folder = tiny.write_checkpoint(tmp_path / "model", family, **settings)
    path = write_gguf(folder, tmp_path / "model.gguf", ("Q8_0", "Q4_0", "Q5_1"))
    assert_matches_transformers(create_engine(path, dtype="float32", kv_cache_gb=0.01), folder)
    assert Checkpoint(path).config.end_tokens == {tiny.END, tiny.SECOND_END}
    if case != "llama 3":  # whose frequencies are rounded differently
        assert Checkpoint(path).config == Checkpoint(folder).config


def test_mixed_types_read_and_run_as_their_values(mixed, monkeypatch):
    monkeypatch.setattr(gguf_tensors, "_WEIGHTS_AT_ONCE", 100 * 256)  # not a whole number of heads
    ours, theirs = map(Checkpoint, mixed)
    torch.testing.assert_close(ours.read_all(), theirs.read_all(), rtol=0, atol=0, check_dtype=False)
    assert ours.read_embedding().equal(theirs.read_embedding().bfloat16())
    assert ours.read_output_layer().equal(theirs.read_output_layer().bfloat16())
    assert ours.num_parameters == theirs.num_parameters
    assert {header.quantized_as for header in ours.matrices.values()} == {*MIXED, None} - {"F16"}
    assert_matches_transformers(create_engine(mixed[0], dtype="float32", kv_cache_gb=0.01), mixed[1])


@pytest.mark.parametrize("split", [COLUMN_PARALLEL, ROW_PARALLEL])
def test_a_rank_gets_its_share_of_each_matrix(mixed, split):
    ours, theirs = (Checkpoint(model, shard=Shard(1, 2)) for model in mixed)
    for module, header in ours.matrices.items():
        weight, expected = (model.read_linear(module, *header[:2], split) for model in (ours, theirs))
        assert weight.format is header.format
        assert weight.dequantize().data.float().equal(expected.data)


def test_a_draft_in_either_format_changes_no_reply(mixed):
    file, folder = mixed
    for target, draft in ((file, folder), (folder, file)):
        engine = create_engine(target, draft, kv_cache_gb=0.01)
        drafted = reply(engine, speculation={"drafter": "model", "tree": [2, 2, 1]})
        assert drafted.speculation.accepted > 12
        assert_same_reply(engine, drafted, reply(engine, speculation="off"))
        assert target is folder or not NATIVE or engine.info.backend in NATIVE


def test_rows_that_pad_the_embedding_are_no_part_of_the_vocabulary(tmp_path, target):
    padded = write_gguf(tiny.write_checkpoint(tmp_path, vocab_size=tiny.VOCAB_SIZE + 9), tmp_path / "padded.gguf")
    for pair in ((padded, target), (target, padded)):
        assert "model" in create_engine(*pair, kv_cache_gb=0.01).info.drafters
    other = write_gguf(tiny.save(tiny.build_model(), tmp_path / "other", swap=(65, 66)), tmp_path / "other.gguf")
    with pytest.raises(StartupError, match="has a different tokenizer: id 65"):
        create_engine(target, other)


@pytest.mark.parametrize(("kind", "dtype"), [("F32", torch.float32), ("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_an_unquantized_file_runs_in_its_own_type(tmp_path, kind, dtype):
    checkpoint = Checkpoint(write_gguf(tiny.write_checkpoint(tmp_path), tmp_path / "model.gguf", (kind,)))
    assert checkpoint.dtype == checkpoint.read_embedding().dtype == dtype
    assert {header[2:] for header in checkpoint.matrices.values()} == {(WeightFormat.DENSE, 0, None)}


def test_the_files_sampling_settings_are_the_defaults(tmp_path, gguf_content):
    settings = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    path = write(tmp_path / "model.gguf", gguf_content[0] | settings, gguf_content[1])
    assert read_sampling_defaults(path) == {"temperature": 0.6, "top_k": 20}


def test_sizes_may_be_listed_for_each_layer(tmp_path, gguf_content):
    metadata, tensors = gguf_content
    keys = "llama.attention.head_count", "llama.attention.head_count_kv", "llama.feed_forward_length"
    listed = write(tmp_path / "listed.gguf", metadata | {key: [metadata[key]] * 2 for key in keys}, tensors)
    assert Checkpoint(listed).config == Checkpoint(write(tmp_path / "plain.gguf", metadata, tensors)).config


def test_a_configs_attn_factor_is_ignored_as_in_transformers(tmp_path):
    rope = SCALED | {"rope_type": "yarn", "attn_factor": 0.878}
    folder = tiny.write_checkpoint(tmp_path, "qwen3", rope_parameters=rope, max_position_embeddings=64)
    path = write_gguf(folder, tmp_path / "model.gguf", changes={"qwen3.rope.scaling.yarn_attn_factor": 0.878})
    assert Checkpoint(path).config == Checkpoint(folder).config


def test_a_replaced_file_is_read_anew_and_never_mixed_with_the_old_one(tmp_path, gguf_content):
    metadata, tensors = gguf_content
    old = Checkpoint(path := write(tmp_path / "model.gguf", metadata, tensors))
    write(tmp_path / "new", metadata | {"llama.context_length": 99}, tensors).replace(path)
    assert Checkpoint(path).config.max_positions == 99
    with pytest.raises(StartupError, match="changed while it was being read"):
        old.read_embedding()
    assert list(tmp_path.iterdir()) == [path]
