"""LoRA adapters in the engine: each gives its merged model's tokens, and shares nothing with another."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from outrider import RequestError
from outrider.core.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint
from outrider.models.lora.adapter import open_adapters
from outrider.outputs import join_outputs
from outrider.runner.model_runner import LocalModelRunner
from tests import tiny
from tests.adapters import edit_adapter, write_adapter, write_two_adapters
from tests.architectures import ARCHITECTURES, write_multimodal
from tests.engine.emulation.builds import every_build
from tests.engine.models.test_architectures import errors_by_token, write_once
from tests.engine.rig import (
    NATIVE,
    PROMPT,
    assert_idle,
    assert_same_reply,
    create_backend,
    create_engine,
    create_runner,
    oracle_logits,
    params,
    reply,
    run_to_end,
)
from tests.gguf_files import write_gguf

NAMES = ["sql", None, "team/chat"]
# The first two need logits for only some of their tokens, so the last layer's rows are not the batch's.
MIXED = [SequenceInput(PROMPT, 0, range(3 * n, 3 * n + 3), 30 + 3 * n, adapter=(n + 1) % 3) for n in range(3)]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def adapted_runner(base, adapters, backend):
    checkpoint = Checkpoint(base)
    return LocalModelRunner(checkpoint, create_backend(backend), 12, 512, adapters=open_adapters(adapters, checkpoint))


def find_errors(runner, base, adapters):
    """Returns each sequence's errors against its merged model."""
    merged = [*(folder / "merged" for folder in adapters.values()), base]
    pairs = zip(runner.execute(MIXED), merged, strict=True)
    return [errors_by_token(logits, oracle_logits(folder, PROMPT)[-len(logits) :]) for logits, folder in pairs]


@pytest.fixture(scope="module")
def engine(target, noisy_draft, adapters):
    return create_engine(target, [noisy_draft, "self", "lookahead"], dtype="float32", lora_modules=adapters)


@pytest.mark.parametrize(
    "speculation", ["off", "auto", {"tree": [3, 2, 1]}, {"drafter": "self", "length": 3}, {"drafter": "lookahead"}]
)
def test_two_adapters_and_the_base_in_one_batch_give_their_merged_models_tokens(engine, target, adapters, speculation):
    outputs = engine.generate([PROMPT] * 3, [params(lora=name, speculation=speculation) for name in NAMES])
    for name, output in zip(NAMES, outputs, strict=True):
        logits = oracle_logits(adapters[name] / "merged" if name else target, PROMPT + output.token_ids)
        expected = torch.tensor(logits[len(PROMPT) - 1 : -1]).log_softmax(1)
        assert output.token_ids == expected.argmax(1).tolist()
        np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected.amax(1), atol=1e-4)
        assert output.speculation.drafted or speculation in ("off", "auto", {"drafter": "lookahead"})
    assert len({tuple(output.token_ids) for output in outputs}) == 3
    assert_idle(engine)


@pytest.mark.parametrize("queued", [True, full(False)])
def test_speculation_overlap_and_batching_change_no_reply(target, noisy_draft, adapters, queued):
    engine = create_engine(target, noisy_draft, queued=queued, lora_modules=adapters)
    options = [{"lora": name, "temperature": 1, "seed": 3, "max_tokens": 9 + 5 * n} for n, name in enumerate(NAMES)]
    together = engine.generate([PROMPT] * 3, [params(speculation={"tree": [2, 2]}, **each) for each in options])
    for output, each in zip(together, options, strict=True):
        assert_same_reply(engine, output, reply(engine, speculation="off", cache_salt="alone", **each))


def test_the_self_drafter_drafts_with_the_requests_adapter(target, tmp_path):
    """It skips the first layer, which is made to do nothing. So it is a perfect draft if it has the adapter."""
    model = tiny.build_model()
    for module in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
        module.weight.data.zero_()
    base = tiny.save(model, tmp_path / "base")
    adapter = write_adapter(tmp_path / "late", base, r".*layers\.1\..*|lm_head")
    engine = create_engine(base, "self", learn=False, lora_modules={"late": adapter})
    options = {"max_tokens": 13, "speculation": {"drafter": "self", "length": 3}}
    outputs = engine.generate([PROMPT] * 2, [params(lora=name, **options) for name in (None, "late")])
    assert [output.speculation.accepted for output in outputs] == [9, 9]
    assert outputs[0].token_ids != outputs[1].token_ids


@pytest.mark.parametrize("name", [name if name == "phi4-mini" else full(name) for name in ARCHITECTURES])
def test_every_family_matches_its_merged_models(name, tmp_path, tmp_path_factory):
    base = write_once(tmp_path_factory.getbasetemp(), name)
    adapters = write_two_adapters(tmp_path, base)
    assert max(map(max, find_errors(adapted_runner(base, adapters, "torch"), base, adapters))) < 5e-5
    for backend in NATIVE[:1]:  # rounding can send a few tokens to another expert
        assert max(map(np.median, find_errors(adapted_runner(base, adapters, backend), base, adapters))) < 0.03


@pytest.mark.matrix
@pytest.mark.parametrize("backend", every_build())
def test_native_kernels_give_the_same_bits_in_any_batch_and_leave_the_base_alone(backend, odd_target, odd_adapters):
    runner = adapted_runner(odd_target, odd_adapters, backend)
    assert max(map(max, find_errors(runner, odd_target, odd_adapters))) < 0.05
    together = [logits.copy() for logits in runner.execute(MIXED)]
    np.testing.assert_array_equal(together[2], create_runner(odd_target, backend).execute(MIXED[2:])[0])
    for sequence, logits in zip(MIXED, together, strict=True):
        for start, end in ((0, 3), (3, 34), (34, 35), (35, 36)):
            piece = SequenceInput(PROMPT[start:end], start, range(9, 12), 1, adapter=sequence.adapter)
            [alone] = runner.execute([piece])
        np.testing.assert_array_equal(alone[0], logits[-1])


@pytest.mark.parametrize("backend", ["torch", *NATIVE[:1]])
@pytest.mark.full
def test_a_gguf_base_takes_the_adapters_of_its_original(backend, target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "model")
    file = write_gguf(folder, tmp_path / "model.gguf", ("Q4_0", "Q8_0"))  # the folder gets the rounded weights
    adapters = write_two_adapters(tmp_path, folder)
    unrounded = {"lm_head.base_layer.weight": Checkpoint(target).read_output_layer()}  # as PEFT saves it
    edit_adapter(adapters["sql"], lambda tensors: tensors | unrounded)
    errors = find_errors(adapted_runner(file, adapters, backend), folder, adapters)
    assert max(map(np.median, errors)) < (5e-5 if backend == "torch" else 0.05)


@pytest.mark.parametrize("model_type", [full("gemma3"), full("gemma4"), full("qwen3_5")])
def test_an_adapter_of_a_multimodal_model_serves_its_text_decoder(model_type, tmp_path):
    base, loader = write_multimodal(tmp_path / "base", model_type), AutoModelForImageTextToText
    adapter = write_adapter(tmp_path / "adapter", base, r".*(proj|qkv|linear)", loader=loader)
    with torch.no_grad():
        expected = loader.from_pretrained(adapter / "merged")(torch.tensor([PROMPT])).logits[0].numpy()
    [logits] = adapted_runner(base, {"a": adapter}, "torch").execute(MIXED[:1])
    assert errors_by_token(logits, expected[-len(logits) :]).max() < 5e-5


def test_each_adapter_has_its_own_prefix_cache_and_memory_of_replies_until_a_purge(engine):
    """The reply is forced, so that it is the same under every adapter."""

    def send(name):
        own = params(lora=name, speculation={"drafter": "lookup", "length": 1}, logit_bias={7: 100}, max_tokens=3)
        engine.add_request(PROMPT, own, tenant="ann")
        [output] = map(join_outputs, run_to_end(engine).values())
        return output.usage.cached_tokens, output.speculation.accepted

    assert [send(name) for name in NAMES] == [(0, 0)] * 3
    assert [send(name) for name in NAMES] == [(32, 1)] * 3
    engine.forget("ann")
    assert [send(name) for name in NAMES] == [(0, 0)] * 3


def test_a_logged_reply_returns_only_to_the_same_weights_under_the_same_name(target, adapters, tmp_path):
    changed = edit_adapter(shutil.copytree(adapters["sql"], tmp_path / "changed"), lora_alpha=8.001)
    moved = shutil.copytree(adapters["sql"], tmp_path / "moved")
    options = params(lora="sql", temperature=2, seed=1, speculation={"drafter": "lookup", "length": 8})
    results, trace = [], None
    for folder in (adapters["sql"], moved, changed):
        engine = create_engine(target, lora_modules={"sql": folder})
        if trace:
            engine.add_reply("", trace.salt_digest, trace.tokens.tolist(), len(PROMPT), 0)
        engine.add_request(PROMPT, options, trace=True)
        [output] = map(join_outputs, run_to_end(engine).values())
        trace = trace or output.trace
        assert output.token_ids == trace.tokens[len(PROMPT) :].tolist()
        results.append((output.speculation.accepted > 16, output.trace.domain == trace.domain))
    assert results == [(False, True), (True, True), (False, False)]


def test_a_request_cannot_name_an_unknown_adapter_or_mix_domains(engine):
    for options, message in (
        ({"lora": "math"}, "there is no adapter 'math'; loaded are: sql, team/chat"),
        ({"lora": 1}, "lora must be a string"),
        ({"lora": "sql", "speculation": {"domain": "other"}}, "cannot be given with an adapter"),
        ({"speculation": {"domain": engine.info.adapters["sql"]}}, "domain must be"),
    ):
        with pytest.raises(RequestError, match=message):
            reply(engine, **options)
