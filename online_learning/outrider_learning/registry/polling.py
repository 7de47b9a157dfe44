"""Polls a shared document by the digest in its first bytes, and reads the whole only when that has changed.

The digest is inside the document, so it goes wherever the content goes: a Redis that was emptied or restored from a
dump cannot look unchanged. Release 7a5ff5d ignores it, and drops it when it writes.
A document without one is read whole each time.
"""

import hashlib
from collections.abc import Callable
from typing import Generic, TypeVar

from outrider_learning.registry.backends import RegistryBackend

Content = TypeVar("Content")

_OPENING = b'{"digest":"'
_DIGEST_CHARS = 32
_HEAD_BYTES = len(_OPENING) + _DIGEST_CHARS


def with_digest(document: str, watched: str | None = None) -> bytes:
    """Puts the digest of `watched`, by default of everything, first in a JSON object that has other keys."""
    digest = hashlib.sha256((watched or document).encode()).hexdigest()[:_DIGEST_CHARS]
    return _OPENING + f'{digest}",{document[1:]}'.encode()


class PolledDocument(Generic[Content]):
    """Safe to call from any thread."""

    def __init__(self, backend: RegistryBackend, parse: Callable[[bytes], Content]) -> None:
        self.backend = backend
        self._parse = parse
        self._last: tuple[bytes, Content] | None = None

    def poll(self) -> tuple[bytes, Content]:
        """Returns the document and its content. While the digest is the same, they are the objects returned before."""
        last = self._last
        if last and last[0].startswith(_OPENING) and self.backend.get_head(_HEAD_BYTES) == last[0][:_HEAD_BYTES]:
            return last
        document = self.backend.get()
        last = self._last = document, self._parse(document)
        return last

    def forget(self) -> None:
        """Makes the next poll read the whole document."""
        self._last = None
