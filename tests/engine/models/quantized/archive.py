"""Tiny checkpoints that each format's own library wrote, with checksums of the weights that it dequantized."""

import hashlib
import json
import tarfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

ARCHIVE, CHECKSUMS = Path(__file__).with_name("checkpoints.tar.xz"), "checksums.json"


def checksum(matrix):
    """Adding 0 turns -0 into 0."""
    return hashlib.sha256((matrix.detach().float() + 0).contiguous().numpy()).hexdigest()[:16]


def read_checksums(folder):
    """Returns the type that the library dequantizes to, and a checksum for each quantized module."""
    content = json.loads((folder / CHECKSUMS).read_text())
    return getattr(torch, content["dtype"]), content["modules"]


def list_cases():
    with tarfile.open(ARCHIVE) as archive:
        return sorted({Path(name).parts[0] for name in archive.getnames()})


def extract(root):
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            (root / member.name).parent.mkdir(parents=True, exist_ok=True)
            (root / member.name).write_bytes(archive.extractfile(member).read())
    tiny.write_tokenizer(root)
    for folder in filter(Path.is_dir, list(root.iterdir())):
        for file in filter(Path.is_file, root.iterdir()):
            (folder / file.name).write_bytes(file.read_bytes())
    return root


def edit_tensors(folder, changes):
    """A change is a tensor, a function of the stored one, or None to remove it."""
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    tensors |= {key: change(tensors[key]) if callable(change) else change for key, change in changes.items()}
    kept = {key: value.contiguous() for key, value in tensors.items() if value is not None}
    save_file(kept, folder / "model.safetensors")


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_config(folder, quantization_config=settings | changes)
