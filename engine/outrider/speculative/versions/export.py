"""Rewrites an EAGLE-3 head from the original layout into that of the speculators library."""

import json
from pathlib import Path

from safetensors.torch import save_file

from outrider.errors import StartupError
from outrider.model_files.layout import SINGLE_FILE, shard_index, weight_files
from outrider.models.head_layout import AUX_LAYERS_KEY, OUTER_KEYS, to_original_layout
from outrider.models.tensor_files import TensorFiles
from outrider.speculative.drafters.eagle import EAGLE
from outrider.speculative.heads.checkpoint import original_name
from outrider.speculative.registry import find_drafts

_SPECULATIVE_TOKENS = 3


def rewrite_as_speculators(folder: Path, target: str) -> None:
    if EAGLE not in find_drafts([folder]):
        raise StartupError("only an eagle head has a speculators layout")
    content = to_original_layout(folder)
    if nested_layers := (content.pop("eagle_config", None) or {}).get(AUX_LAYERS_KEY):
        content.setdefault(AUX_LAYERS_KEY, [layer + 1 for layer in nested_layers])
    method = {"proposal_type": "greedy", "speculative_tokens": _SPECULATIVE_TOKENS}
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [method],
            "verifier": {"name_or_path": target, "architectures": []},
        },
        "norm_before_residual": False,  # spelled out, because vLLM takes its absence for true
        **{key: content.pop(key) for key in OUTER_KEYS if key in content},
        "transformer_layer_config": {key: value for key, value in content.items() if key != "architectures"},
    }
    stored = TensorFiles(folder).read_all()
    tensors = {original_name(key).replace("midlayer.", "layers.0."): value.clone() for key, value in stored.items()}
    for old in filter(None, [shard_index(folder), *weight_files(folder)]):
        old.unlink()
    save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1))
