"""An exported draft is a folder that loads as the one that serves does."""

import shutil

from safetensors.torch import load_file

from outrider.heads.checkpoint import HeadCheckpoint
from outrider.heads.speculators import rewrite_as_speculators
from outrider.models.checkpoint import Checkpoint
from outrider.tokenizer import Tokenizer
from outrider_learning.config import Storage
from outrider_learning.fingerprint import inspect_model
from outrider_learning.registry.registry import Registry
from tests.engine.test_folders import SINGLE, other_weights, shards_in_a_subfolder, write_shards
from tests.heads import write_eagle
from tests.learning.rig import publish
from tests.services.api.rig import outrider, serving


def names_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def test_an_export_keeps_extra_templates_and_shards_in_their_subfolders(tmp_path, target, student):
    base, storage = shutil.copytree(target, tmp_path / "draft"), Storage(tmp_path / "state", "target", "draft")
    shards_in_a_subfolder(base)
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    (base / "hf_token.json").write_text("{}")
    publish(Registry(storage), student)
    with serving(target, base, storage=storage) as rig:
        for version in ("base", "v1"):
            outrider(rig, "drafts", "export", tmp_path / version, "--version", version)
            assert Tokenizer(tmp_path / version).chat_template(with_tools=True) == "with tools"
    assert names_in(tmp_path / "base") == names_in(base) - {"hf_token.json"}
    assert names_in(tmp_path / "v1") == names_in(student) | {"additional_chat_templates/tool_use.jinja"}
    assert inspect_model(tmp_path / "v1") == inspect_model(student)


def test_a_head_is_read_from_one_file_before_shards_and_either_becomes_a_speculator(tmp_path, deep_target):
    def read_fc():
        head = HeadCheckpoint(folder, Checkpoint(deep_target).config)
        return head.read("fc.weight", *head.head.shapes()["fc.weight"])

    folder = write_eagle(tmp_path / "head")
    in_shards = other_weights(folder)
    write_shards(folder, in_shards)
    assert read_fc().equal(load_file(folder / SINGLE)["fc.weight"])
    (folder / SINGLE).unlink()
    rewrite_as_speculators(folder, "some/target")
    assert names_in(folder) == {"config.json", SINGLE}
    assert read_fc().equal(in_shards["fc.weight"])
