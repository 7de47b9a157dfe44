"""A GGUF file that cannot be served is refused in one line, from its header alone."""

import random
import re
import sys
import tracemalloc

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFEndian

from outrider import StartupError
from outrider.model_files.layout import find_tensors
from outrider.models.checkpoint import Checkpoint
from outrider.models.hub import fetch_model
from outrider.text.tokenizer import Tokenizer
from tests.gguf_files import random_blocks, write

ONES = np.ones(64, np.float32), Type.F32


def assert_refused(path, cause, load=fetch_model):
    with pytest.raises(StartupError, match=re.escape(cause)) as caught:
        load(path)
    assert str(caught.value).isprintable() and path.parent.name in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "has the architecture 'mamba'; supported are gemma2, gemma3"),
        ({"general.type": "adapter"}, "holds no whole model"),
        ({"llama.block_count": ...}, "llama.block_count is missing"),
        ({"llama.block_count": 1 << 30}, "llama.block_count must be above 0 and at most 4096"),
        ({"llama.block_count": 3}, "has no tensor blk.2.attn_norm.weight"),
        ({"llama.block_count": 1}, "has the tensor 'blk.1.attn_k.weight' and 8 more"),
        ({"llama.attention.head_count_kv": [2, 1]}, "head_count_kv that differs between layers"),
        ({"llama.attention.head_count_kv": [2]}, "head_count_kv must be a list of 2 numbers"),
        ({"llama.attention.head_count_kv": [0, 0]}, "head_count_kv must be above 0"),
        ({"llama.feed_forward_length": 128}, "blk.0.ffn_gate.weight has shape (96, 64), but its metadata implies"),
        ({"llama.expert_count": 8}, "llama.expert_used_count is missing"),
        ({"general.type": "mmproj"}, "is an mmproj file"),
        ({"general.architecture": "clip"}, "is an mmproj file"),
        ({"llama.attention.causal": False}, "uses llama.attention.causal = False"),
        ({"llama.rope.dimension_count": 8}, "uses llama.rope.dimension_count = 8"),
        ({"llama.rope.scaling.type": "longrope"}, "uses the RoPE scaling 'longrope'"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base must be a number, not nan"),
        ({"tokenizer.ggml.model": "bert"}, "uses the tokenizer 'bert'"),
        ({"tokenizer.ggml.pre": "viking"}, "uses the pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.pre": ...}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.tokens": ["a"] * 300}, "has 300 tokens, but the embedding has 263 rows"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type must be a list of 263 numbers"),
        ({"tokenizer.ggml.eos_token_id": 263}, "eos_token_id is 263, but there are 263 tokens"),
        ({"general.tags": [[1], [2]]}, "has a list of lists"),
    ],
)
def test_metadata_is_refused_by_name(tmp_path, gguf_content, changes, cause):
    assert_refused(write(tmp_path / "model.gguf", gguf_content[0] | changes, gguf_content[1]), cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"output_norm.weight": ...}, "has no tensor output_norm.weight"),
        ({"token_embd.weight": ...}, "has no tensor token_embd.weight"),
        ({"blk.0.attn_q_norm.weight": ONES}, "'blk.0.attn_q_norm.weight', which its architecture has no use for"),
        ({"output_norm.weight": (np.ones(64, np.int32), Type.I32)}, "stores 'output_norm.weight' as I32"),
        ({"rope_freqs.weight": ONES}, "rope_freqs.weight must hold 8 positive numbers"),
    ],
)
def test_a_tensor_is_refused_by_name(tmp_path, gguf_content, changes, cause):
    assert_refused(write(tmp_path / "model.gguf", gguf_content[0], gguf_content[1] | changes), cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer.ggml.tokens": ["a"] * 263}, "has 'a' twice"),
        ({"tokenizer.ggml.tokens": [b"\xff"] * 263}, "which is not UTF-8"),
        ({"tokenizer.ggml.merges": ["<|second_end|> the"]}, "which makes no token"),
        ({"tokenizer.ggml.merges": ["th e"]}, "cannot load the tokenizer"),
    ],
)
def test_a_damaged_vocabulary_is_refused(tmp_path, gguf_content, changes, cause):
    assert_refused(write(tmp_path / "model.gguf", gguf_content[0] | changes, gguf_content[1]), cause, Tokenizer)


def _set_first_type(content, number):
    start = content.index(b"output_norm.weight") + len("output_norm.weight") + 12
    return content[:start] + bytes([number]) + content[start + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "is cut short, at 0 bytes"),
        (lambda content: content[:1000], "is cut short, at 1,000 of at least"),
        (lambda content: content[:-100], "is cut short"),
        (lambda content: content + bytes(100), "bytes after its last tensor"),
        (lambda content: b"GGUF\1\0\0\0" + content[8:], "has GGUF version 1"),
        (lambda content: content[:8] + b"\xff" * 8 + content[16:], "it claims 18,446,744,073,709,551,615 tensors"),
        (lambda content: _set_first_type(content, 200), "as the unknown type 200"),
        (lambda content: _set_first_type(content, Type.Q4_K), "are not whole blocks of Q4_K"),
        (lambda content: b"<!DOCTYPE html>" + content, "is a web page"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (lambda content: b"tjgg" + content[4:], "or a file in GGUF format"),
    ],
)
def test_damaged_bytes_are_named(tmp_path, gguf_content, damage, cause):
    path = write(tmp_path / "model.gguf", *gguf_content)
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(path, cause)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "scale"),
    [("Q8_0", b"\0\x7e"), ("Q4_0", b"\0\xfc"), ("MXFP4", b"\xff"), ("Q5_1", b"\0\x7c"), ("BF16", b"\xc0\x7f")],
)
def test_a_scale_or_a_weight_that_is_not_finite_is_refused(tmp_path, gguf_content, kind, scale):
    blocks = random_blocks(Type[kind], (64, 96))
    blocks[-1, : len(scale)] = list(scale)
    tensors = gguf_content[1] | {"blk.1.ffn_down.weight": (blocks, Type[kind])}
    assert_refused(
        write(tmp_path / "model.gguf", gguf_content[0], tensors),
        "blk.1.ffn_down.weight holds NaN or infinity",
        lambda path: Checkpoint(path).read_linear("model.layers.1.mlp.down_proj", 64, 96, None),
    )


def test_an_unfinished_download_of_the_full_size_is_refused(tmp_path, gguf_content):
    content = (path := write(tmp_path / "model.gguf", *gguf_content)).read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert_refused(path, "holds only zeros, as after an unfinished download", Checkpoint)


def test_a_big_endian_file_a_broken_link_and_a_missing_file_are_named(tmp_path, gguf_content):
    assert_refused(write(tmp_path / "big.gguf", gguf_content[0], {}, endianess=GGUFEndian.BIG), "is a big-endian")
    (tmp_path / "link.gguf").symlink_to("gone")
    assert_refused(tmp_path / "link.gguf", "is a link to gone, which does not exist")
    assert_refused(tmp_path / "absent.gguf", "there is no file")


def test_a_missing_swapped_or_renamed_part_is_named(tmp_path, gguf_content):
    write(tmp_path / "m.gguf", *gguf_content, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    second.rename(tmp_path / "whole.gguf")
    assert_refused(third, "is one of 3 parts, and m-00002-of-00003.gguf is missing")
    assert_refused(tmp_path / "whole.gguf", "is part 2 of 3, so its name must end in -00002-of-00003.gguf")
    second.write_bytes(third.read_bytes())
    assert_refused(first, "m-00002-of-00003.gguf is part 3 of 3")


def test_without_the_gguf_package_the_message_says_to_install_it(tmp_path, gguf_content, monkeypatch):
    path = write(tmp_path / "model.gguf", *gguf_content)
    monkeypatch.delitem(sys.modules, "outrider.model_files.gguf.header", raising=False)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert_refused(path, "needs the gguf package")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 20))])
def test_a_corrupted_header_loads_or_is_refused_in_one_line_with_little_memory(tmp_path, gguf_content, seed):
    whole, rng = write(tmp_path / "model.gguf", *gguf_content), random.Random(seed)
    content, header_size = whole.read_bytes(), min(tensor.start for [tensor] in find_tensors(whole).values())
    # Counts, types and sizes follow names, and the vocabulary would otherwise take most of the hits.
    after_names = [found.end() for found in re.finditer(rb"[a-z]+\.[a-z0-9_.]+", content[:header_size])]
    Checkpoint(whole), Tokenizer(whole)  # imports take memory too
    num_refused = 0
    for attempt in range(100):
        start = rng.choice(
            [rng.randrange(24), rng.randrange(header_size), *[rng.choice(after_names) + rng.randrange(28)] * 3]
        )
        number = rng.choice([0, rng.randrange(40), 1 << rng.randrange(64), (1 << 64) - 1, rng.getrandbits(64)])
        patch = number.to_bytes(8, "little")[: rng.choice([1, 4, 8])]
        path = tmp_path / f"{attempt}.gguf"
        path.write_bytes(content[:start] + patch + content[start + len(patch) :] if attempt % 10 else content[:start])
        tracemalloc.start()
        try:
            Checkpoint(path).read_all()
            Tokenizer(path).encode("the end")
        except StartupError as error:
            assert str(error).isprintable() and len(str(error)) < 600
            num_refused += 1
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 8 << 20
    assert num_refused > 50
