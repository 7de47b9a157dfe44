"""Rewrites cases of checkpoints.tar.xz: `python -m tests.engine.models.quantized.write_checkpoints CASE...`.

The libraries are not dependencies of the project. The archive is from autoawq 0.2.7.post3, auto-gptq 0.7.1,
gptqmodel 7.7.0, transformers 5.27.1 and compressed-tensors 0.21.0. Only `compressed-g-idx` needs compressed-tensors
0.12.2, because later releases no longer write a group index.

A writer quantizes the model in `source` into `folder`, and returns the library's dequantized weights by module.
"""

import json
import sys
import tarfile
import tempfile
from functools import partial
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from tests import tiny
from tests.engine.models.quantized.archive import ARCHIVE, CHECKSUMS, checksum, extract


def load(source, dtype):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).requires_grad_(False)
    return model, {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def save(model, folder, replaced, settings=None):
    """`replaced` has each quantized module's tensors, by suffix."""
    tensors = {key: value for key, value in model.state_dict().items() if key.rpartition(".")[0] not in replaced}
    tensors |= {name + suffix: value for name, own in replaced.items() for suffix, value in own.items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    model.config.save_pretrained(folder)
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors")
    if settings:
        tiny.edit_config(folder, quantization_config=settings)


def by_suffix(module):
    return {f".{key}": value for key, value in module.state_dict().items()}


def write_autoawq(source, folder, group_size=32, kept=("k_proj",)):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    (model, linears), replaced, weights = load(source, torch.float16), {}, {}
    quantizer = SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4)
    for name, linear in linears.items():
        if not name.endswith(kept):
            linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, linear.weight.data)
            packed = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
            replaced[name] = by_suffix(packed)
            weights[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group_size).T
    settings = AwqConfig(q_group_size=group_size, modules_to_not_convert=list(kept))
    save(model, folder, replaced, settings.to_transformers_dict())
    return weights


def write_autogptq(source, folder, bits, group_size):
    """As its early releases left a model: with a bias in every layer, and the settings in a file of their own."""
    # Its __init__ imports its model classes, which need an older transformers.
    sys.modules["auto_gptq"] = module_from_spec(find_spec("auto_gptq"))
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None  # it calls this without a GPU too
    (model, linears), replaced, weights = load(source, torch.float16), {}, {}
    for name, linear in linears.items():
        solver = GPTQ(linear)
        solver.quantizer.configure(bits, perchannel=True, sym=True, mse=False)
        solver.add_batch(torch.randn(512, linear.in_features), None)
        scales, zeros, group_index = solver.fasterquant(group_size=group_size, actorder=True)
        packed = QuantLinear(bits, group_size, linear.in_features, linear.out_features, bias=True)
        packed.pack(linear, scales, zeros, group_index)
        replaced[name], weights[name] = by_suffix(packed), packed(torch.eye(linear.in_features).half()).T
    save(model, folder, replaced)
    settings = {"bits": bits, "group_size": group_size, "damp_percent": 0.01, "desc_act": True, "sym": True}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    return weights


def write_gptqmodel(source, folder, texts=None, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    texts = texts or [{"input_ids": torch.randint(256, (256,)).tolist(), "attention_mask": [1] * 256} for _ in range(8)]
    model.quantize(texts, backend=BACKEND.TORCH)
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    return {name: each.dequantize_weight().T for name, each in loaded.named_modules() if hasattr(each, "qweight")}


def write_compressed(source, folder, groups, dtype=torch.bfloat16, ignore=("lm_head",), **settings):
    """`groups` has the targets for each preset's name, or a whole scheme. Scales come from each block's range."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model, _ = load(source, dtype)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore), **settings))
    quantized = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for key, parameter in model.named_parameters():
        if key.endswith("_scale"):
            parameter.data.fill_(1)
    for module in quantized.values():
        calibrate(module, module.quantization_scheme.weights)
    is_early = any(hasattr(module, "weight_g_idx") for module in quantized.values())
    compressor = ModelCompressor.from_pretrained_model(
        model, quantization_format="pack-quantized" if is_early else None
    )
    compressor.compress_model(model)
    save(model, folder, {})
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: module.weight for name, module in quantized.items()}


def calibrate(module, args):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, global_scale = module.weight.data, None
    if hasattr(module, "weight_g_idx"):
        module.weight_g_idx.data = torch.randperm(weight.shape[1]).int() // args.group_size
        weight = weight[:, module.weight_g_idx.argsort()]
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = global_scale = generate_gparam(weight.min(), weight.max())
    by_row = 1, args.group_size or weight.shape[1]
    blocks = cut_blocks(weight, args.block_structure or (weight.shape if args.strategy == "tensor" else by_row))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale)
    module.weight_scale.data = scales.to(weight.dtype).view_as(module.weight_scale)
    module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)


def cut_blocks(weight, block):
    whole = pad(weight, (0, -weight.shape[1] % block[1], 0, -weight.shape[0] % block[0]))
    return whole.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))


def write_fp8(source, folder, **options):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize, _dequantize_fp8_weight

    (model, linears), replaced, weights = load(source, torch.bfloat16), {}, {}
    settings = FineGrainedFP8Config(**options)
    quantizer, block = Fp8Quantize(SimpleNamespace(quantization_config=settings)), settings.weight_block_size
    for name, linear in linears.items():
        # It reads partial blocks, but writes only whole ones.
        whole = cut_blocks(linear.weight, block).flatten(2).flatten(0, 1) if block else linear.weight
        codes, scales = quantizer.convert({".weight": whole}).values()
        codes = codes[: linear.out_features, : linear.in_features]
        replaced[name] = {".weight": codes, ".weight_scale_inv": scales}
        if not block:  # as AutoFP8 names them
            replaced[name] = {".weight": codes, ".weight_scale": scales[0, 0], ".input_scale": torch.tensor(0.1)}
        weights[name] = _dequantize_fp8_weight(codes, scales, block, torch.float32)
    save(model, folder, replaced, settings.to_dict())
    return weights


def write_mxfp4(source, folder):
    """transformers rounds to MXFP4 only on a GPU. So compressed-tensors makes the codes, and it dequantizes them."""
    from safetensors.torch import load_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    names = write_compressed(source, folder, {"MXFP4A16": ["Linear"]})
    stored, replaced, weights = load_file(folder / "model.safetensors"), {}, {}
    for name in names:
        blocks, scales = stored[f"{name}.weight_packed"].unflatten(1, (-1, 16)), stored[f"{name}.weight_scale"]
        replaced[name] = {"_blocks": blocks.clone(), "_scales": scales.clone()}
        weights[name] = convert_moe_packed_tensors(blocks[None], scales[None])[0].T
    save(load(source, torch.bfloat16)[0], folder, replaced, Mxfp4Config().to_dict())
    return weights


def scheme(*targets, **weights):
    return {"targets": list(targets), "weights": weights}


def compressed(*groups, **options):
    return partial(write_compressed, groups={f"group_{index}": each for index, each in enumerate(groups)}, **options)


FLOAT8 = {"num_bits": 8, "type": "float"}
WRITERS = {
    "awq": write_autoawq,
    "autogptq-desc-act": partial(write_autogptq, bits=4, group_size=64),
    "autogptq-3-bit-rows": partial(write_autogptq, bits=3, group_size=-1),
    "gptq-v1-mixed": partial(
        write_gptqmodel,
        bits=4,
        group_size=32,
        sym=False,
        desc_act=True,
        act_group_aware=False,
        dynamic={r"-:.*v_proj": {}, r"+:.*q_proj": {"bits": 8}, r".*o_proj": {"bits": 2}, r".*k_proj": {"bits": 3}},
    ),
    "gptq-v2": partial(write_gptqmodel, bits=4, group_size=32, sym=False, format="gptq_v2"),
    "compressed-w4a16": compressed(scheme("Linear", num_bits=4, group_size=32), ignore=["re:.*up_proj"]),
    "compressed-g-idx": compressed(scheme("Linear", num_bits=4, group_size=32, actorder="group")),
    "compressed-mixed": compressed(
        scheme("Linear", num_bits=4, group_size=16, symmetric=False),
        scheme("re:.*[kv]_proj", num_bits=8, group_size=32, symmetric=False),
        scheme("model.layers.0.self_attn.v_proj", num_bits=6, strategy="channel"),
        scheme("re:.*o_proj", num_bits=3, strategy="tensor", symmetric=False),
        scheme("re:.*q_proj", num_bits=8, group_size=32),
        scheme("Embedding", num_bits=4, group_size=32),
    ),
    "compressed-w8a8": partial(write_compressed, groups={"W8A8": ["Linear"]}),
    "compressed-fp8": compressed(
        scheme("re:.*self_attn.*proj", strategy="tensor", **FLOAT8) | {"input_activations": FLOAT8},
        scheme("re:.*gate_proj", strategy="channel", **FLOAT8),
        scheme("re:.*up_proj", group_size=32, scale_dtype=torch.uint8, **FLOAT8),
        scheme("re:.*down_proj", strategy="block", block_structure=[48, 64], **FLOAT8),
        kv_cache_scheme=FLOAT8,
    ),
    "compressed-mxfp4": partial(write_compressed, groups={"MXFP4A16": ["Linear"]}),
    "compressed-nvfp4": partial(write_compressed, groups={"NVFP4": ["Linear"]}),
    "fp8-blocks": partial(write_fp8, weight_block_size=(64, 64)),
    "fp8-e8m0": partial(write_fp8, weight_block_size=(64, 64), scale_fmt="ue8m0"),
    "fp8-tensor": partial(write_fp8, weight_block_size=None, activation_scheme="static"),
    "mxfp4": write_mxfp4,
}


def main(cases, scratch):
    model, root = tiny.build_model(num_hidden_layers=1), scratch / "cases"
    with torch.no_grad():  # a row with no negative weight has a zero point of 0, which GPTQ's version 1 cannot store
        model.model.layers[0].mlp.gate_proj.weight[3].abs_()
        model.model.layers[0].self_attn.k_proj.weight[3].abs_()
    source = tiny.save(model, scratch / "source")
    root.mkdir()
    if ARCHIVE.exists():
        extract(root)
    for case in cases:
        torch.manual_seed(0)
        (root / case).mkdir(exist_ok=True)
        weights = WRITERS[case](source, root / case)
        [dtype] = {str(weight.dtype).removeprefix("torch.") for weight in weights.values()}
        modules = {name: checksum(weight) for name, weight in weights.items()}
        (root / case / CHECKSUMS).write_text(json.dumps({"dtype": dtype, "modules": modules}))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in ("config.json", "quantize_config.json", CHECKSUMS, "model.safetensors"):
            for file in sorted(file for case in WRITERS for file in (root / case).glob(name)):
                member = tarfile.TarInfo(str(file.relative_to(root)))
                member.size = file.stat().st_size
                with file.open("rb") as content:
                    archive.addfile(member, content)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
