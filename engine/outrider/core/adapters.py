"""What a request knows of its LoRA adapter."""

from collections.abc import Iterable
from typing import NamedTuple

from outrider.names import SHARED, name_adapter_domain


class AdapterId(NamedTuple):
    number: int  # in `ForwardBatch.adapters`
    digest: bytes  # of its name and its content, for its cache scopes
    domain: str


BASE_MODEL = AdapterId(0, b"", SHARED)


def number_adapters(digests: Iterable[tuple[str, bytes]]) -> dict[str, AdapterId]:
    """Takes the adapters' names and digests, in the order that the model loads them."""
    return {
        name: AdapterId(number, digest, name_adapter_domain(name, digest))
        for number, (name, digest) in enumerate(digests, 1)
    }
