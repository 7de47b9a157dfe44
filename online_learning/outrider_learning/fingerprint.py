"""Names a model by its content, in milliseconds and without torch."""

import hashlib
import json
from dataclasses import dataclass
from math import prod
from pathlib import Path

from outrider.errors import StartupError, first_line
from outrider.hub import weight_files

_DEFINING_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_SAMPLE_BYTES = 4096
_MAX_HEADER_BYTES = 100 << 20  # safetensors' own limit


@dataclass(frozen=True)
class ModelFacts:
    fingerprint: str
    dtype: str  # as safetensors names it
    num_parameters: int


def inspect_model(folder: Path) -> ModelFacts:
    """Hashes both ends of each tensor: any training changes them, and all of a 70B model would take minutes."""
    samples, dtype, num_parameters = {}, "", 0
    for path in weight_files(folder):
        try:
            with path.open("rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
                data_start = file.tell()
                header.pop("__metadata__", None)
                for name, tensor in header.items():
                    start, end = tensor["data_offsets"]
                    size = min(_SAMPLE_BYTES, end - start)
                    sample = hashlib.sha256(json.dumps([tensor["dtype"], tensor["shape"]]).encode())
                    for offset in (start, end - size):
                        file.seek(data_start + offset)
                        sample.update(file.read(size))
                    samples[name] = sample.hexdigest()
                    num_parameters += prod(tensor["shape"])
                    dtype = tensor["dtype"] if name.endswith("embed_tokens.weight") else dtype
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise StartupError(f"cannot read {path} as safetensors: {first_line(error)}") from error
    for name in (*_DEFINING_FILES, *_TEMPLATE_FILES):
        if (folder / name).is_file():
            samples[name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    fingerprint = hashlib.sha256(json.dumps(samples, sort_keys=True).encode()).hexdigest()[:16]
    return ModelFacts(fingerprint, dtype, num_parameters)
