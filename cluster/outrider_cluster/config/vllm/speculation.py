"""Turns vLLM's speculative config into a `--draft`."""

from collections.abc import Mapping
from typing import Any

from outrider.errors import shorten
from outrider.models.model_names import is_local, with_revision

# The flags that each set one key of the config.
KEY_FLAGS = {
    **dict.fromkeys(("spec_model", "speculative_model"), "model"),
    **dict.fromkeys(("spec_tokens", "num_speculative_tokens"), "num_speculative_tokens"),
    "spec_method": "method",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
}
_LOOKUPS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_HEADS = {"eagle": "eagle", "eagle3": "eagle", "medusa": "medusa", "mtp": "mtp"}
# These only tune speed, which the controller does here.
_TUNING = {
    *("num_speculative_tokens", "num_speculative_tokens_per_batch_size", "speculative_token_tree"),
    *("prompt_lookup_min", "prompt_lookup_max", "disable_by_batch_size", "disable_padded_drafter_batch"),
    *("draft_tensor_parallel_size", "draft_sample_method", "max_model_len", "enforce_eager"),
}


def choose_draft(config: Mapping[str, Any], target: object = None) -> tuple[str | None, list[str]]:
    """Returns the draft, if the method needs one, and notices. Those and a ValueError follow the option's name."""
    given = {key: value for key, value in config.items() if value is not None}
    method, model, revision = (_take_text(given, key) for key in ("method", "model", "revision"))
    tuning = [key for key in given if key in _TUNING or key.startswith("suffix_decoding_")]
    if unknown := [key for key in given if key not in tuning]:
        raise ValueError(f"has the key {shorten(unknown[0])!r}, which is not supported; leave it out")
    notices = []
    if tuning:
        notices.append(f"sets {shorten(', '.join(tuning), 200)}, but the controller chooses how to draft in each step")
    if model in _LOOKUPS or model == "mtp":  # older releases named these methods as models
        method, model = method or model, None
    method = "mtp" if method and method.endswith("_mtp") else method or "draft_model"
    if method == "mtp" and model == target:  # vLLM reads the layer from the model that is named
        model = None

    if method in _LOOKUPS:
        return None, [f"asks for {method}, which the lookup drafter does here; it is always loaded", *notices]
    if method != "draft_model" and method not in _HEADS:
        supported = ", ".join(["draft_model", "ngram", "suffix", *_HEADS])
        raise ValueError(f"has the method {shorten(method)!r}, which is not supported; only {supported} are")
    if model is None:
        if method == "draft_model":
            raise ValueError("needs a model or a method")
        head = _HEADS[method]
        own = "loads the target's MTP layer; if there is none, it " if head == "mtp" else ""
        return head, [f"{own}starts a new {head} head, which drafts once it has learned from logged requests", *notices]
    # A folder may hold a head that Outrider exported. vLLM also tells EAGLE-3 by its name.
    if method not in ("draft_model", "eagle3") and not is_local(model) and "eagle3" not in model.lower():
        raise ValueError(
            f"names a published {method} head, and only EAGLE-3's can be loaded; "
            "leave out the model, and a new head learns from your requests"
        )
    return with_revision(model, revision) if revision else model, notices


def _take_text(config: dict[str, Any], key: str) -> str | None:
    if (value := config.pop(key, None)) is not None and not (isinstance(value, str) and value.strip()):
        raise ValueError(f"must have a name as its {key}")
    return value.strip() if value else None
