"""Which GGUF file a path or a hub name stands for, and what is downloaded for it."""

import pytest
import torch

from outrider import StartupError
from outrider.model_files.gguf.names import choose_model, list_models
from outrider.models.checkpoint import Checkpoint
from outrider.models.hub import fetch_model, fetch_tokenizer, name_source
from outrider.models.model_names import default_name
from outrider_cluster.config.settings import DEFAULT_DRAFT, DEFAULT_TARGET, Settings
from tests import tiny
from tests.gguf_files import write
from tests.mock_hub import NAME

FILES = [
    *["m-Q4_K_M.gguf", "m.q4_k.gguf", "m-IQ4_XS.gguf", "m-bf16.gguf", "m-f16.gguf", "mmproj-m-f16.gguf"],
    *["m-Q2_K.gguf", "m-UD-Q2_K.gguf", "m-Q5_K_M-imat.gguf", "imatrix_m.gguf", "Q6_K/m-00002-of-00002.gguf"],
    *["m-q4_0.gguf", "m-q4_0-00001-of-00002.gguf", "a-Q3_K_S.gguf", "b-Q3_K_S.gguf", "README.md"],
    *["._m-Q4_K_M.gguf", "MTP/mtp-m-Q4_K_M.gguf", "ple-m-Q4_K_M.gguf"],
]


@pytest.fixture
def repository(tmp_path, gguf_content):
    write(tmp_path / "source/m-Q4_K_M.gguf", *gguf_content)
    write(tmp_path / "source/Q8_0/m[1]-Q8_0.gguf", *gguf_content, split_max_tensors=12)
    (tmp_path / "source/mmproj-m-Q8_0.gguf").write_text("a vision encoder")
    (tmp_path / "source/config.json").write_text('{"model_type": "llama"}')
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("tag", "parts"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("Q4_K", ["m.q4_k.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("Q2_K", ["m-Q2_K.gguf"]),
        ("UD-Q2_K", ["m-UD-Q2_K.gguf"]),
        ("Q5_K_M", ["m-Q5_K_M-imat.gguf"]),
        ("Q6_K", ["Q6_K/m-00001-of-00002.gguf", "Q6_K/m-00002-of-00002.gguf"]),
        ("Q4_0", ["m-q4_0.gguf"]),
        ("b-Q3_K_S.gguf", ["b-Q3_K_S.gguf"]),
    ],
)
def test_a_tag_names_one_model(tag, parts):
    assert choose_model(NAME, list_models(FILES), tag) == parts


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ("Q5_K", "has no GGUF file for Q5_K"),
        ("Q4_XS", "has no GGUF file for Q4_XS"),
        ("mmproj-m-f16.gguf", "is an mmproj file"),
        ("imatrix_m", "has no GGUF file for"),
        ("Q3_K_S", "has several GGUF files for Q3_K_S; give some/model:TAG with one of a-Q3_K_S, b-Q3_K_S$"),
    ],
)
def test_a_tag_that_names_none_or_several_is_refused(tag, cause):
    with pytest.raises(StartupError, match=cause):
        choose_model(NAME, list_models(FILES), tag)


def test_any_part_a_blob_a_link_and_a_folder_name_the_model(repository, tmp_path):
    first, second = sorted((repository / "Q8_0").iterdir())
    whole, link = repository / "m-Q4_K_M.gguf", tmp_path / "link.gguf"
    link.symlink_to(second)
    assert {fetch_model(name) for name in (first, second, link, first.parent, f"{repository}:q8_0")} == {first}
    with pytest.raises(StartupError, match=r"source:TAG with one of Q4_K_M, Q8_0$"):
        fetch_model(repository)
    blob = whole.rename(tmp_path / "sha256-0a1b@c")
    torch.testing.assert_close(Checkpoint(blob).read_all(), Checkpoint(second).read_all(), rtol=0, atol=0)


def test_safetensors_weights_win_in_a_folder_unless_a_tag_is_given(tmp_path, gguf_content):
    path = write(tiny.write_checkpoint(tmp_path) / "m-Q8_0.gguf", *gguf_content)
    assert (fetch_model(tmp_path), fetch_model(f"{tmp_path}:Q8_0")) == (tmp_path, path)


def test_only_the_tagged_parts_are_fetched_and_a_warm_start_asks_nothing(remote, repository):
    remote.push(repository)
    path = fetch_model(f"{NAME}:q8_0")
    assert sorted(remote.downloads) == [f"Q8_0/m[1]-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert name_source(path) == f"{NAME}:Q8_0"
    remote.push(repository)  # a later commit must not hide what is cached
    other = fetch_model(f"hf.co/{NAME}:Q4_K_M")
    num_requests = remote.num_requests
    assert fetch_model(f"{NAME}:Q8_0", complete_cache=True) == fetch_tokenizer(f"{NAME}:Q8_0") == path
    assert fetch_model(f"{NAME}:q4_k_m") == other
    assert remote.num_requests == num_requests
    path.with_name(path.name.replace("00001-", "00002-")).unlink()
    assert fetch_model(f"{NAME}:Q8_0") == path


def test_a_revision_may_come_before_or_after_the_tag(remote, repository, gguf_content):
    remote.push(repository)
    [commit] = remote.commits
    write(repository / "m-Q4_K_M.gguf", gguf_content[0] | {"llama.context_length": 99}, gguf_content[1])
    remote.push(repository)
    names = f"{NAME}:Q4_K_M@{commit}", f"{NAME}@{commit}:Q4_K_M", f"{NAME}:Q4_K_M"
    assert [Checkpoint(name).config.max_positions for name in names] == [512, 512, 99]


def test_with_no_tag_the_tags_are_listed_whatever_is_cached(remote, repository):
    remote.push(repository)
    for _ in range(2):
        with pytest.raises(StartupError, match=f"has several GGUF files; give {NAME}:TAG with one of Q4_K_M, Q8_0$"):
            fetch_model(NAME)
        fetch_model(f"{NAME}:Q4_K_M")
    with pytest.raises(StartupError, match="has no GGUF file for Q2_K"):
        fetch_model(f"{NAME}:Q2_K")


def test_with_no_tag_the_only_model_is_fetched(remote, repository):
    (repository / "m-Q4_K_M.gguf").unlink()
    remote.push(repository)
    path = fetch_model(NAME)
    remote.is_down = True
    assert fetch_model(NAME) == fetch_model(f"{NAME}:Q8_0") == path


def test_a_tag_is_refused_for_a_repository_of_safetensors(remote, target):
    remote.push(target)
    with pytest.raises(StartupError, match="has no GGUF file of a model"):
        fetch_model(f"{NAME}:Q8_0")
    assert remote.downloads == []


def test_the_served_name_and_the_default_draft():
    names = "/models/m-Q8_0-00002-of-00003.gguf", f"{NAME}:Q4_K_M@main", f"{NAME}@main"
    assert list(map(default_name, names)) == ["m-Q8_0", f"{NAME}:Q4_K_M", NAME]
    assert Settings(target=f"{DEFAULT_TARGET}-GGUF:Q4_K_M").drafts == (DEFAULT_DRAFT,)
    assert Settings(target="model.gguf").drafts == ()
