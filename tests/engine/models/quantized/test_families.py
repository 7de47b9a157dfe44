"""Quantized files of mixtures of experts, fused projections and multimodal models."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from outrider import StartupError
from outrider.models import open_files
from outrider.models.checkpoint import Checkpoint
from outrider.models.weight_format import WeightFormat
from outrider.runner.footprint import count_weight_bytes, describe_weights
from outrider.runner.model_runner import LocalModelRunner
from outrider_learning.storage.fingerprint import inspect_model
from tests import tiny
from tests.architectures import write_architecture
from tests.engine.models.quantized.archive import edit_tensors
from tests.engine.models.quantized.test_serving import dequantized
from tests.engine.rig import MAX_DIVERGENCE, create_backend, measure_divergence, native_backends

MIXTRAL = "model.layers.0.block_sparse_moe"
ROUTER = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


def further(*cases):
    return [pytest.param(case, marks=pytest.mark.full) for case in cases]


def rewrite(source, folder, change, **settings):
    """`change` takes the tensors and returns the new ones."""
    folder.mkdir()
    tensors = change(load_file(source / "model.safetensors"))
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, folder / "model.safetensors")
    for file in source.glob("*config.json"):
        shutil.copy(file, folder)
    tiny.edit_config(folder, **settings)
    return folder


def assert_same_logits(folder, plain):
    for backend, limit in MAX_DIVERGENCE.items():
        assert measure_divergence(folder, backend, plain) < limit


def make_experts(tensors):
    """Each is the one MLP, and the second has its gate and up projections swapped."""
    names = [{"gate": "w1", "up": "w3", "down": "w2"}, {"gate": "w3", "up": "w1", "down": "w2"}]
    result = {key: value for key, value in tensors.items() if ".mlp." not in key} | {f"{MIXTRAL}.gate.weight": ROUTER}
    for key, value in tensors.items():
        if found := re.search(r"\.mlp\.(\w+)_proj(.+)", key):
            result |= {f"{MIXTRAL}.experts.{index}.{names[index % 2][found[1]]}{found[2]}": value for index in range(3)}
    return result


def write_mixtral(source, folder, change=make_experts):
    llamas = dict.fromkeys(("attention_bias", "mlp_bias", "pretraining_tp", "architectures"), ...)
    return rewrite(source, folder, change, model_type="mixtral", num_local_experts=3, num_experts_per_tok=2, **llamas)


@pytest.mark.parametrize("case", ["autogptq-desc-act", *further("awq", "compressed-w4a16", "fp8-blocks")])
def test_experts_with_a_tensor_each_and_one_projection_left_in_floats(cases, case, tmp_path):
    plain = write_mixtral(dequantized(cases / case), tmp_path / "plain")
    module = f"{MIXTRAL}.experts.2.w3"

    def change(tensors):
        kept = {key: value for key, value in make_experts(tensors).items() if not key.startswith(module)}
        return kept | {f"{module}.weight": load_file(plain / "model.safetensors")[f"{module}.weight"]}

    assert_same_logits(write_mixtral(cases / case, tmp_path / "model", change), plain)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """As it is published, and in floats by transformers' own conversion."""
    root, stacks = tmp_path_factory.mktemp("gpt-oss"), {}
    source = write_architecture(root / "source", "gpt-oss", seed=1)

    def pack(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            count, in_features, out_features = tensors.pop(key).shape
            blocks = torch.randint(256, (count, out_features, in_features // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            stacks[key] = convert_moe_packed_tensors(blocks, scales)
        return tensors

    left_out = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": left_out}
    packed = rewrite(source, root / "packed", pack, quantization_config=settings)
    tiny.write_tokenizer(packed)
    return packed, rewrite(source, root / "plain", lambda tensors: tensors | stacks)


def test_gpt_oss_in_mxfp4_has_transformers_weights_and_logits(gpt_oss):
    packed, plain = map(Checkpoint, gpt_oss)
    for key in plain:
        assert packed.read_stored(key).float().equal(plain.read_stored(key).float())
    assert packed.num_parameters == plain.num_parameters == inspect_model(gpt_oss[0]).num_parameters
    assert packed.num_parameters - packed.num_active_parameters == 2 * 2 * 3 * 64 * 96
    assert_same_logits(*gpt_oss)


@native_backends
def test_stacks_stay_packed_and_count_towards_the_memory(gpt_oss, backend):
    native, (packed, plain) = create_backend(backend), map(Checkpoint, gpt_oss)
    experts = next(iter(packed.read_experts("model.layers.0.mlp.experts", packed.config.layers[0].moe, 64)))
    assert {each.format for each in experts} == {WeightFormat.MXFP4}
    assert describe_weights(packed, native).startswith("MXFP4 7")
    saved = count_weight_bytes(plain, native) - count_weight_bytes(packed, native)
    assert saved == 2 * 4 * 3 * 64 * 96 * (2 - 18 / 32)
    assert plain.matrices["model.layers.0.mlp.experts.down_proj"][:2] == (4 * 64, 96)


@pytest.mark.full
def test_stacks_in_fp8_have_a_scale_for_each_block_of_each_expert(tmp_path):
    source, stacks = write_architecture(tmp_path / "source", "gemma4-moe"), {}

    def pack(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            count, rows, columns = tensors[key].shape
            scales = torch.rand(count, -(-rows // 32), -(-columns // 32)) + 0.5
            tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
            by_weight = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)[:, :rows, :columns]
            stacks[key] = tensors[key].float() * by_weight
        return tensors

    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    packed = rewrite(source, tmp_path / "packed", pack, quantization_config=settings)
    assert len(stacks) == 6
    assert measure_divergence(packed, "torch", rewrite(source, tmp_path / "plain", lambda all: all | stacks)) < 1e-6


@pytest.mark.full
def test_fused_projections_are_cut_apart_without_unpacking(cases, tmp_path):
    def fuse(tensors):
        for fused, parts in {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}.items():
            for key in [key for key in tensors if f".{parts[0]}_proj" in key]:
                pieces = [tensors.pop(key.replace(f".{parts[0]}_proj", f".{part}_proj")) for part in parts]
                tensors[key.replace(f".{parts[0]}_proj", f".{fused}_proj")] = (
                    pieces[0] if "g_idx" in key else torch.cat(pieces, 1)
                )
        return tensors

    llamas = dict.fromkeys(("attention_bias", "mlp_bias", "pretraining_tp", "architectures"), ...)
    phi = rewrite(cases / "gptq-v2", tmp_path / "phi", fuse, model_type="phi3", pad_token_id=None, **llamas)
    assert_same_logits(phi, dequantized(cases / "gptq-v2"))


@pytest.mark.parametrize("case", ["fp8-tensor", *further("compressed-w4a16")])
def test_a_multimodal_checkpoint_is_read_whatever_its_vision_tower_holds(cases, case, tmp_path):
    """The first is laid out as Ministral 3 is. The second names its targets as transformers' modules are named."""
    text = json.loads((cases / case / "config.json").read_text())
    settings = text.pop("quantization_config")
    tower = "vision_tower.transformer.layers.0.attention.q_proj"
    extras = {f"{tower}.weight": torch.zeros(2, 2).to(torch.float8_e4m3fn), f"{tower}.weight_packed": torch.zeros(1)}
    if case == "fp8-tensor":
        settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
        extras["language_model.model.layers.0.mlp.up_proj.activation_scale"] = torch.tensor(1.0)
    for group in settings.get("config_groups", {}).values():
        group["targets"] = [r"re:model\.language_model\..*_proj", "lm_head"]

    def wrap(tensors):
        return {f"language_model.{key}": value for key, value in tensors.items()} | extras

    folder = rewrite(cases / case, tmp_path / "model", wrap)
    config = {"model_type": "mistral3", "text_config": text, "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    assert_same_logits(folder, dequantized(cases / case))


@native_backends
@pytest.mark.parametrize("name", ["qwen3.5-moe", *further("gemma4-moe")])
def test_rounding_takes_the_experts_but_not_routers_or_gates(backend, name, tmp_path, monkeypatch):
    checkpoint, native, dense = Checkpoint(write_architecture(tmp_path, name)), create_backend(backend), set()
    pack = type(native.create_packer()).pack_linear

    def record(packer, parts):
        dense.update(part.out_features for part in parts if part.format is WeightFormat.DENSE)
        return pack(packer, parts)

    monkeypatch.setattr(type(native.create_packer()), "pack_linear", record)
    monkeypatch.setattr(LocalModelRunner, "_allocate", lambda *_: None)
    LocalModelRunner(checkpoint, native, 1, 16, quantization=WeightFormat.Q4_K)
    assert dense - {1, tiny.VOCAB_SIZE} == {6}  # so many experts, and value heads
    assert (1 in dense) == (name == "qwen3.5-moe")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{MIXTRAL}.experts.1.w3.{kind}": None for kind in ("qweight", "qzeros", "scales")}, "1.w3.qweight$"),
        ({f"{MIXTRAL}.experts.2.w2.scales": None}, "2.w2.scales$"),
        (
            {f"{MIXTRAL}.experts.2.w1.{kind}": lambda x: x.chunk(2, 1)[0] for kind in ("qweight", "qzeros", "scales")},
            r"2.w1.qweight holds weights of shape \(48, 64\), but config.json implies \(96, 64\)",
        ),
    ],
)
def test_a_missing_or_misshapen_expert_is_named_as_the_file_names_it(cases, tmp_path, changes, named):
    edit_tensors(folder := write_mixtral(cases / "awq", tmp_path / "model"), changes)
    with pytest.raises(StartupError, match=f"{MIXTRAL}.experts.{named}"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"down_proj_scales": None}, "has no tensor .*1.mlp.experts.down_proj_scales"),
        ({"down_proj_scales": None, "down_proj_blocks": None}, "has no tensor .*1.mlp.experts.down_proj_blocks"),
        ({"down_proj_scales": lambda x: x[1:]}, "down_proj_scales has shape .* have 4 experts"),
        ({"down_proj_scales": lambda x: x[..., 1:]}, "in each expert: .*down_proj_scales has shape"),
        (
            dict.fromkeys(("down_proj_scales", "down_proj_blocks"), lambda x: x[1:]),
            r"down_proj_blocks .* \(3, 96, 64\)",
        ),
        ({"gate_up_proj_bias": lambda x: x[1:]}, "gate_up_proj_bias holds"),
        ({"down_proj": torch.zeros(4, 96, 64)}, "has both"),
    ],
)
def test_a_damaged_stack_is_named(gpt_oss, tmp_path, changes, named):
    folder = rewrite(gpt_oss[0], tmp_path / "model", dict)
    edit_tensors(folder, {f"model.layers.1.mlp.experts.{key}": change for key, change in changes.items()})
    with pytest.raises(StartupError, match=named):
        Checkpoint(folder)


def test_a_file_of_many_tensors_is_not_opened_again_for_each(gpt_oss, monkeypatch):
    opened, open_file = [], open_files.safe_open
    monkeypatch.setattr(open_files, "safe_open", lambda *arguments: opened.append(arguments) or open_file(*arguments))
    monkeypatch.setattr(open_files, "_MANY_TENSORS", 10)
    monkeypatch.setattr(open_files, "_BYTES_BETWEEN_CLOSES", 100_000)
    checkpoint, expected = Checkpoint(gpt_oss[1]), load_file(gpt_oss[1] / "model.safetensors")
    assert all(checkpoint.read_stored(key).equal(value) for key, value in expected.items())
    assert 2 <= len(opened) <= 5 < len(expected) / 5
