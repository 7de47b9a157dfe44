"""A folder that transformers loads gives transformers' logits, however it was saved, re-saved or tied."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import StartupError
from outrider.core.batch import SequenceInput
from outrider.model_files.generation_config import read_sampling_defaults
from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import Shard
from outrider.models.tensor_files import FLOAT_TYPES
from outrider_learning.storage.fingerprint import inspect_model
from outrider_learning.training.distill import Student
from tests import tiny
from tests.engine.rig import NATIVE, create_engine, create_runner, oracle, oracle_logits, params

TOKENS = np.random.default_rng(0).integers(tiny.VOCAB_SIZE, size=48).tolist()
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


def error_against(expected, folder, backend="torch"):
    [logits] = create_runner(folder, backend).execute([SequenceInput(TOKENS, 0, range(4), len(TOKENS))])
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def edit_tensors(folder, change):
    tensors = change({name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()})
    save_file(tensors, folder / SINGLE, {"format": "pt"})


def without(*endings):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.endswith(endings)}


def renamed(rename):
    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def other_weights(folder):
    return {name: tensor.flip(0).clone() for name, tensor in load_file(folder / SINGLE).items()}


def write_shards(folder, tensors, pattern="model-{}.safetensors", index=INDEX):
    weight_map = {name: pattern.format(number % 2) for number, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        (folder / file).parent.mkdir(exist_ok=True)
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def single_file_beside_shards(folder):
    write_shards(folder, other_weights(folder))


def single_file_beside_an_index_without_shards(folder):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": {OUTPUT: "gone.safetensors"}}))


def saved_again_in_shards(folder):
    tiny.save(tiny.build_model(seed=1), folder, max_shard_size="100KB")


def consolidated_beside_shards(folder):
    write_shards(folder, other_weights(folder))
    (folder / SINGLE).rename(folder / "consolidated.safetensors")


def shards_in_a_subfolder(folder):
    write_shards(folder, other_weights(folder), "weights/part[{}].safetensors")
    (folder / SINGLE).unlink()


def a_tensor_in_two_shards(folder):
    tensors = other_weights(folder)
    write_shards(folder, tensors)
    edit_tensors(folder, lambda own: load_file(folder / "model-1.safetensors") | {OUTPUT: own[OUTPUT]})
    (folder / SINGLE).replace(folder / "model-1.safetensors")


def file_named_by_the_config(folder):
    save_file(other_weights(folder), folder / "tuned.safetensors")
    tiny.edit_config(folder, transformers_weights="tuned.safetensors")


def index_named_by_the_config(folder):
    write_shards(folder, other_weights(folder), index="tuned.safetensors.index.json")
    tiny.edit_config(folder, transformers_weights="tuned.safetensors.index.json")


def a_file_for_each_rank(folder):
    """As save_pretrained(distributed_checkpoint=True) leaves them, with each tensor cut along its last axis."""
    tensors = other_weights(folder)
    (folder / SINGLE).unlink()
    for rank in range(2):
        pieces = {name: tensor.chunk(2, -1)[rank].contiguous() for name, tensor in tensors.items()}
        corners = {name: [0] * (piece.ndim - 1) + [rank * piece.shape[-1]] for name, piece in pieces.items()}
        info = json.dumps({name: {"saved_offsets": corner} for name, corner in corners.items()})
        save_file(
            pieces, folder / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors", {"DCP_SHARDING_INFO": info}
        )


def config_for_this_version(folder):
    shutil.copy(folder / "config.json", folder / "config.4.0.0.json")
    tiny.edit_config(folder, configuration_files=["config.4.0.0.json"], rms_norm_eps=0.5)


def adapter_beside_the_weights(folder):
    """Without PEFT, transformers loads the model's own weights. A merge into the adapter's folder leaves this too."""
    (folder / "adapter_config.json").write_text("{}")
    save_file(other_weights(folder), folder / "adapter_model.safetensors")


def bare_decoder(folder):
    tiny.save(tiny.build_model(tie_word_embeddings=True).model, folder)


def changed(tensors=None, **config):
    def change(folder):
        edit_tensors(folder, tensors or dict)
        tiny.edit_config(folder, **config)

    return change


def with_mixed_types(tensors):
    kinds = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float32)
    return {name: tensor.to(kinds[number % len(kinds)]) for number, (name, tensor) in enumerate(tensors.items())}


STRAYS = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8), "vision_tower.proj.weight": torch.ones(1, 64)}
LAYOUTS = {
    change.__name__: change
    for change in (
        single_file_beside_shards,
        single_file_beside_an_index_without_shards,
        saved_again_in_shards,
        consolidated_beside_shards,
        shards_in_a_subfolder,
        a_tensor_in_two_shards,
        file_named_by_the_config,
        index_named_by_the_config,
        a_file_for_each_rank,
        config_for_this_version,
        adapter_beside_the_weights,
        bare_decoder,
    )
} | {
    "tied_with_another_output_layer": changed(tie_word_embeddings=True),
    "tied_with_both_stored": changed(lambda own: own | {OUTPUT: own[EMBEDDING].clone()}, tie_word_embeddings=True),
    "tied_with_only_the_output_layer": changed(without(EMBEDDING), tie_word_embeddings=True),
    "no_prefix": changed(renamed(lambda name: name.removeprefix("model."))),
    "one_prefix_more": changed(renamed("model.{}".format)),
    "stray_tensors": changed(lambda own: own | STRAYS),
    "biases_left_out": changed(attention_bias=True, mlp_bias=True),
    "a_norm_left_out": changed(without("0.input_layernorm.weight")),
    "mixed_types": changed(with_mixed_types),
}


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_served_and_trained_as_transformers_reads_it(layout, folder, tmp_path):
    LAYOUTS[layout](folder)
    expected = oracle_logits(folder, TOKENS)
    assert error_against(expected, folder) < 1e-5
    assert all(error_against(expected, folder, backend) < 0.03 for backend in NATIVE[:1])
    assert inspect_model(folder).num_parameters == Checkpoint(folder).num_parameters

    (version := tmp_path / "version").mkdir()
    Student(Checkpoint(folder), torch.device("cpu")).save(version)
    assert Checkpoint(version).config == Checkpoint(folder).config
    assert error_against(expected, version) < 1e-5
    np.testing.assert_allclose(oracle_logits(version, TOKENS), expected, atol=1e-4)


def test_a_rank_reads_its_share_of_a_distributed_checkpoint_and_misses_a_lost_file(folder):
    whole = other_weights(folder)[OUTPUT]
    a_file_for_each_rank(folder)
    assert Checkpoint(folder, shard=Shard(1, 4)).read(OUTPUT, *whole.shape, split=1).equal(whole[:, 16:32])
    assert Checkpoint(folder).matrices["lm_head"][:2] == whole.shape
    next(folder.glob("shard-00001-*")).unlink()
    with pytest.raises(StartupError, match="a rank's file is missing"):
        Checkpoint(folder).read_embedding()


@pytest.mark.parametrize(("add", "named"), [(single_file_beside_shards, INDEX), (a_file_for_each_rank, "shard-00001")])
def test_other_weights_beside_the_single_file_are_named_and_left_out(target, folder, add, named, caplog):
    add(folder)
    shutil.copy(target / SINGLE, folder)
    assert Checkpoint(folder).read_embedding().equal(Checkpoint(target).read_embedding())
    assert inspect_model(folder) == inspect_model(target)
    [warning] = caplog.messages
    assert named in warning


def test_a_fingerprint_is_of_the_weights_that_serve(target, folder):
    original = inspect_model(target).fingerprint
    single_file_beside_shards(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")  # never part of a fingerprint
    assert inspect_model(folder).fingerprint == original
    (folder / SINGLE).unlink()
    assert inspect_model(folder).fingerprint != original
    write_shards(folder, load_file(target / SINGLE))
    assert inspect_model(folder).fingerprint == original


def scaled(kind, **values):
    """In the spelling of transformers 4."""
    return {"rope_parameters": ..., "rope_theta": 500, "rope_scaling": {"type": kind, **values}}


FACTORS = {"short_factor": [1.0, 1.5] * 4, "long_factor": [4.0] * 8}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CONFIGS = {  # the family, its changes, and the context that they give
    "yarn": ("qwen2", scaled("yarn", factor=4.0, original_max_position_embeddings=512), 2048),
    "yarn_with_no_original": ("llama", scaled("yarn", factor=4), 2048),
    "yarn_as_qwen3_advises": ("qwen3", scaled("yarn", factor=4.0, original_max_position_embeddings=400), 1600),
    "yarn_already_stretched": ("llama", scaled("yarn", factor=4.0, original_max_position_embeddings=128), 512),
    "yarn_with_no_factor": ("llama", scaled("yarn", factor=None, original_max_position_embeddings=128), 512),
    "linear": ("llama", scaled("linear", factor=2.0), 1024),
    "dynamic": ("llama", scaled("dynamic", factor=2.0), 512),
    "llama3": ("llama", scaled("llama3", **LLAMA_3), 512),
    "longrope": ("llama", scaled("longrope", **FACTORS) | {"original_max_position_embeddings": 64}, 64),
    "proportional": ("llama", scaled("proportional", partial_rotary_factor=0.5), 512),
    "a_partial_factor_that_is_ignored": ("llama", {"partial_rotary_factor": 0.5}, 512),
    "both_spellings": ("llama", {"rope_theta": 77.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}, 1024),
    "defaults_left_out": (
        "llama",
        dict.fromkeys(("rope_parameters", "head_dim", "rms_norm_eps", "hidden_act", "architectures", "dtype"), ...),
        512,
    ),
    "a_window_that_llama_ignores": ("llama", {"sliding_window": 8}, 512),
    "a_window_that_is_off": ("qwen2", {"sliding_window": 8, "max_window_layers": 0, "layer_types": ...}, 512),
    "a_window_from_layer_1": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": ...},
        512,
    ),
    "ministral": (
        "mistral",
        {"model_type": "ministral", "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        512,
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_is_read_as_transformers_reads_it(name, tmp_path):
    family, changes, context = CONFIGS[name]
    tiny.edit_config(tiny.write_checkpoint(tmp_path, family), **changes)
    assert error_against(oracle_logits(tmp_path, TOKENS), tmp_path) < 1e-5
    assert Checkpoint(tmp_path).config.max_positions == context


@pytest.mark.parametrize(
    "changes",
    [
        {"max_position_embeddings": 16, **scaled("yarn", factor=4.0)},
        {"max_position_embeddings": 64, **scaled("dynamic", factor=4.0)},
        scaled("longrope", **FACTORS, original_max_position_embeddings=64),
    ],
    ids=["yarn", "dynamic", "longrope"],
)
def test_the_whole_context_gives_the_tokens_that_transformers_generates(folder, changes):
    tiny.edit_config(folder, **changes)
    engine = create_engine(folder, dtype="float32")
    [reply] = engine.generate([TOKENS], params(max_tokens=16))
    expected = oracle(folder).generate(torch.tensor([TOKENS]), max_new_tokens=16, eos_token_id=None)
    assert TOKENS + list(reply.token_ids) == expected[0].tolist()
    assert engine.info.max_model_len == 64


def widened(*endings):
    return lambda own: {name: tensor.float() if name.endswith(endings) else tensor for name, tensor in own.items()}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (changed(dtype="float32"), torch.bfloat16),
        (changed(widened("norm.weight"), dtype="float32"), torch.bfloat16),
        (changed(widened("proj.weight"), dtype=..., torch_dtype="float32"), torch.float32),
        (changed(widened(OUTPUT)), torch.bfloat16),
        (changed(widened("weight")), torch.float32),
        (changed(without(EMBEDDING), tie_word_embeddings=True, dtype="float16"), torch.bfloat16),
    ],
)
def test_the_default_type_is_wide_only_where_the_weights_are(folder, change, expected):
    change(folder)
    assert Checkpoint(folder).dtype == FLOAT_TYPES[inspect_model(folder).dtype] == expected


def test_an_end_token_is_one_that_a_file_states(folder):
    tiny.edit_config(folder, eos_token_id=...)
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert Checkpoint(folder).config.end_tokens == set(oracle(folder).generation_config.eos_token_id) == {7, 9}


def test_sampling_defaults_are_the_fields_that_vllm_takes(tmp_path):
    assert read_sampling_defaults(tmp_path) == {}
    taken = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05, "top_k": 20}
    others = {"min_p": None, "max_new_tokens": 2048.0, "do_sample": False, "max_length": 20}
    (tmp_path / "generation_config.json").write_text(json.dumps(taken | others), encoding="utf-8-sig")
    assert read_sampling_defaults(tmp_path) == taken | {"max_tokens": 2048}


@pytest.mark.parametrize(
    ("field", "value"), [("temperature", "hot"), ("top_p", 7), ("top_k", True), ("min_p", [1]), ("max_new_tokens", 0)]
)
def test_a_bad_sampling_default_is_named(tmp_path, field, value):
    (tmp_path / "generation_config.json").write_text(json.dumps({field: value}))
    with pytest.raises(StartupError, match=rf"generation_config\.json: {field} must be"):
        read_sampling_defaults(tmp_path)
