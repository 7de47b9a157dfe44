"""Writes the archive again with llama.cpp's converter. From the repository's root, with LLAMA as its checkout:

    PYTHONPATH=$LLAMA:$LLAMA/gguf-py python -m tests.engine.models.converted.write_files

The archive is from llama.cpp's commit f5e6915.
"""

import json
import tarfile
import tempfile
from pathlib import Path

import gguf
from conversion import get_model_class

from tests import tiny
from tests.engine.models.converted.cases import ARCHIVE, CASES, FUSED, write_case

_CLASSES = {"Gemma4UnifiedForCausalLM": "Gemma4UnifiedForConditionalGeneration"}  # it knows only the whole model's


def write_vocabulary(converter):
    """The converter accepts only published vocabularies."""
    writer, controls = converter.gguf_writer, ["<|start|>", "<|end|>", "<|second_end|>"]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*(f"<0x{byte:02X}>" for byte in range(256)), *tiny.WORDS, *controls])
    writer.add_token_types([6] * 256 + [1] * len(tiny.WORDS) + [3] * len(controls))
    writer.add_token_scores([0.0] * tiny.VOCAB_SIZE)
    writer.add_unk_token_id(tiny.SECOND_END)
    writer.add_bos_token_id(tiny.START)
    writer.add_eos_token_id(tiny.END)


def convert(folder, path, *, fused):
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    converter_class = get_model_class(_CLASSES.get(name, name))
    fuses_experts = fused and gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[converter_class.model_arch]
    kind = gguf.LlamaFileType.MOSTLY_BF16
    converter = converter_class(folder, kind, path, fuse_qkv=fused, fuse_gate_up_exps=fuses_experts)
    inner = getattr(converter, "impl", converter)
    inner.set_vocab = lambda: write_vocabulary(inner)
    converter.write()


def main():
    with tempfile.TemporaryDirectory() as root, tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for case in CASES:
            convert(write_case(Path(root, case), case), path := Path(root, f"{case}.gguf"), fused=case in FUSED)
            member = tarfile.TarInfo(path.name)
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)


if __name__ == "__main__":
    main()
