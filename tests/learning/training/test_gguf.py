"""Learning with a GGUF target and a GGUF draft."""

import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider.models.checkpoint import Checkpoint
from outrider_learning.registry.checkpoints import CheckpointStore
from outrider_learning.registry.export import Export
from outrider_learning.registry.registry import Registry
from outrider_learning.storage.fingerprint import inspect_model
from outrider_learning.storage.hidden_states import FeatureSink
from tests import tiny
from tests.engine.models.test_gguf import LLAMA3
from tests.engine.rig import assert_same_reply, create_engine, reply
from tests.gguf_files import write_gguf
from tests.learning.rig import publish, serve_prompts
from tests.learning.training import test_heads, test_training


def quantize(folder, path, kind="Q8_0", **options):
    return write_gguf(shutil.copytree(folder, path.with_suffix(".source")), path, (kind,), **options)


def export(storage, draft, version, folder):
    exported = Export(Registry(storage), {"model": draft}, version, "model")
    folder.mkdir()
    for file in exported.list_files():
        (folder / file.name).write_bytes(exported.read(file.name, 0, 1 << 30))
    return folder


def test_a_fingerprint_follows_the_content_and_not_the_name_or_the_split(tmp_path, target):
    def facts(name, *arguments, **options):
        return inspect_model(quantize(target, tmp_path / name, *arguments, **options))

    plain = facts("a.gguf")
    assert (plain.dtype, plain.num_parameters) == ("BF16", inspect_model(target).num_parameters)
    assert facts("b.gguf", split_max_tensors=5, changes={"general.name": "another"}) == plain
    assert facts("c.gguf", "Q4_0").as_target != plain.as_target
    retemplated = facts("d.gguf", changes={"tokenizer.chat_template": "other"})
    assert retemplated.fingerprint != plain.fingerprint and retemplated.as_draft == plain.as_draft
    longer = facts("e.gguf", changes={"llama.context_length": 999})
    assert longer.as_draft != plain.as_draft and longer.as_target == plain.as_target


def test_a_gguf_draft_trains_swaps_in_and_exports(storage, tmp_path, target, traffic):
    model = tiny.build_model(rope_parameters=LLAMA3)
    model.lm_head.weight.data[:16] *= 3
    draft = write_gguf(tiny.save(model, tmp_path / "source"), tmp_path / "draft.gguf", ("Q4_0",))
    result = test_training.train(storage, draft, traffic[:96], learning_rate=0.005)
    assert result.error is None and result.comparison.gain > 0.03

    engine = create_engine(target, draft, kv_cache_gb=0.01)
    with CheckpointStore(storage).fetch(result.stored, storage.downloads) as folder:
        engine.swap_draft(engine.load_draft(folder, "v1"))
        shutil.copytree(folder, tmp_path / "learned")
    assert_same_reply(engine, reply(engine, speculation={"length": 2}), reply(engine, speculation="off"))
    engine.swap_draft(engine.load_draft(draft, "base"))
    assert engine.info.draft_version == "base"

    CheckpointStore(storage).delete("v1")
    version = publish(Registry(storage), tmp_path / "learned").version
    learned, base = (export(storage, draft, name, tmp_path / name) for name in (version, "base"))
    _, report = AutoModelForCausalLM.from_pretrained(learned, output_loading_info=True)
    assert not any(report.values())
    assert AutoTokenizer.from_pretrained(learned).get_vocab() == AutoTokenizer.from_pretrained(target).get_vocab()
    assert Checkpoint(learned).config == Checkpoint(base).config == Checkpoint(draft).config


@pytest.mark.parametrize("drafter", ["eagle", "mtp", "medusa"])
@pytest.mark.full
def test_a_head_learns_from_a_gguf_target(storage, tmp_path, forgetful, drafter):
    target = quantize(forgetful, tmp_path / "target.gguf")
    FeatureSink(storage).append(records := serve_prompts(target, drafter, 120))
    result = test_heads.train(storage, target, drafter, records)
    assert result.error is None and result.comparison.gain > 0.2
