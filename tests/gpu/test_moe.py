"""The mixture of experts on Triton, against its formula and against itself in other batches."""

from dataclasses import replace

import pytest
import torch

from outrider import StartupError
from outrider.kernels.cuda import packing
from outrider.kernels.cuda.backend import TritonBackend
from outrider.kernels.cuda.moe import check, mixture
from outrider.kernels.cuda.self_check import find_fault
from outrider.models.config import LayerSpec, ModelConfig, MoeSpec
from outrider.models.weight_format import CODES, WeightFormat
from tests.gpu.rig import DEVICE, round_rows_alike
from tests.mixtures import REORDERED, Mixture, draw

WIDTH, SIZE = 136, 40
DENSE, MXFP4 = WeightFormat.DENSE, WeightFormat.MXFP4
MIXED = [WeightFormat.Q4_K, WeightFormat.Q4_K, WeightFormat.Q6_K, DENSE, REORDERED]


def create_backend(dtype=torch.float32, deterministic=False):
    return TritonBackend(DEVICE, dtype, 1, deterministic)


def run(backend, layer, x, logits):
    return backend.create_kernels().moe(x.to(DEVICE, backend.dtype), logits.to(DEVICE, backend.dtype), layer).cpu()


@pytest.mark.parametrize(
    "formats",
    [MIXED, *(pytest.param([each], marks=[pytest.mark.full] * (each is not MXFP4)) for each in (DENSE, *CODES))],
    ids=lambda formats: "+".join(formats),
)
def test_experts_give_the_formulas_result(formats):
    experts = Mixture(formats, WIDTH, SIZE, num_experts=3, top_k=2, bias=True, renormalizes=formats is MIXED)
    backend, x, logits = create_backend(), draw(3, WIDTH), draw(3, 3).round()  # with ties
    assert experts.measure_error(run(backend, experts.pack(backend.create_packer()), x, logits), x, logits) < 1e-5


def test_a_token_has_the_same_bits_beside_any_others_and_unchosen_experts_are_not_read(monkeypatch):
    monkeypatch.setattr(mixture, "_PIECE", 32)  # several pieces, as in a prefill
    experts, x, logits = Mixture([DENSE], 48, SIZE, top_k=2), draw(35, 48), draw(35, 5)
    logits[:, 1], logits[:, 4] = 3, -9  # one expert has two blocks
    backend = create_backend(torch.float16, deterministic=True)
    layer = experts.pack(backend.create_packer())
    layer.experts.down[0].matrices[4 * 48 :] = torch.nan
    x[0], logits[0], logits[1, 3] = torch.nan, torch.nan, torch.nan  # as padding rows may be
    with round_rows_alike():
        together, alone = run(backend, layer, x, logits), run(backend, layer, x[34:], logits[34:])
    assert together[:2].isnan().all() and experts.measure_error(together[2:], x[2:], logits[2:]) < 0.005
    assert alone.equal(together[34:])


def test_experts_are_overwritten_in_place_only_by_the_same_formats():
    backend, x, logits = create_backend(), draw(1, 32), draw(1, 2)
    mixtures = [
        Mixture([kind], 32, 32, num_experts=2, top_k=1, bias=True) for kind in (MXFP4, MXFP4, WeightFormat.Q4_0)
    ]
    mixtures[1].experts.reverse()
    packers = [backend.create_packer() for _ in mixtures]
    layer, *_ = [each.pack(packer) for each, packer in zip(mixtures, packers, strict=True)]
    assert packers[0].can_overwrite_with(packers[1]) and not packers[0].can_overwrite_with(packers[2])
    packers[0].overwrite_with(packers[1])
    assert mixtures[1].measure_error(run(backend, layer, x, logits), x, logits) < 1e-5


@pytest.mark.full
def test_quantized_experts_are_checked_as_they_load(monkeypatch):
    monkeypatch.setattr(packing, "CHECKED_DEVICES", (DEVICE.type,))
    monkeypatch.setattr(packing, "_checked_in_stacks", set())
    Mixture([MXFP4], WIDTH, SIZE).pack(create_backend().create_packer())
    monkeypatch.setattr(check, "multiply_stacks", lambda *arguments: -mixture.multiply_stacks(*arguments))
    with pytest.raises(StartupError, match=r"differ from torch .* on Q4_0 experts"):
        Mixture([WeightFormat.Q4_0], WIDTH, SIZE).pack(create_backend().create_packer())


@pytest.mark.full
def test_the_check_at_start_is_small_and_notices_a_wrong_choice_of_experts(monkeypatch):
    moe = MoeSpec(num_experts=8, top_k=2, intermediate_size=1 << 20, shared_size=1 << 20)
    sizes = {"num_heads": 1, "num_kv_heads": 1, "head_dim": 16, "intermediate_size": 1 << 20}
    layers = (LayerSpec(**sizes, attention_scale=1.0, rope=None, moe=moe),)
    config = ModelConfig(vocab_size=1 << 20, hidden_size=1 << 20, max_positions=256, norm_epsilon=1e-5, layers=layers)
    assert find_fault(create_backend(torch.float16), config) is None

    def take_too_many(ops, x, logits, layer):
        spec = replace(layer.spec, top_k=layer.spec.num_experts)
        return mixture.mix_experts(ops, x, logits, layer._replace(spec=spec))

    monkeypatch.setattr("outrider.kernels.cuda.kernels.mix_experts", take_too_many)
    assert "differ from torch" in find_fault(create_backend(torch.float16), config)
