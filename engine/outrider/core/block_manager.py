"""Which blocks of a paged KV cache belong to whom, and which hold a prefix worth reusing. No tensors."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

BLOCK_SIZE = 16


def count_blocks(num_slots: int) -> int:
    return -(-num_slots // BLOCK_SIZE)


def cache_slot(blocks: Sequence[int], slot: int) -> int:
    """Where a sequence's slot lies in the whole cache."""
    return blocks[slot // BLOCK_SIZE] * BLOCK_SIZE + slot % BLOCK_SIZE


def hash_tokens(before: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(before + array("q", tokens).tobytes()).digest()


@dataclass
class BlockTable:
    """One sequence's share of a cache."""

    scope: bytes  # prefixes are shared only within a scope
    blocks: list[int] = field(default_factory=list)
    num_computed: int = 0  # tokens whose keys and values are in the cache
    digests: list[bytes] = field(default_factory=list)  # of the full blocks, each covering all tokens up to its end
    is_forgotten: bool = False  # its tenant was purged, so none of its blocks is offered for reuse


class BlockManager:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._owners = [0] * num_blocks
        self._empty = list(range(num_blocks))[::-1]
        self._reusable: OrderedDict[int, None] = OrderedDict()  # unowned but still holding a prefix, oldest first
        self._block_by_digest: dict[bytes, int] = {}
        self._offered: dict[int, tuple[bytes, bytes]] = {}  # by block: its digest and its scope

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._reusable)

    def reuse_prefix(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Starts an empty table on cached blocks. The last token is always left to compute, for its logits."""
        while table.num_computed + BLOCK_SIZE < len(tokens):
            digest = _next_digest(table, tokens)
            block = self._block_by_digest.get(digest)
            if block is None:
                return
            self._reusable.pop(block, None)
            self._owners[block] += 1
            table.blocks.append(block)
            table.digests.append(digest)
            table.num_computed += BLOCK_SIZE

    def share_prefix(self, table: BlockTable, source: BlockTable, num_blocks: int) -> None:
        """Starts an empty table on the first blocks of another, which must be full and computed."""
        table.blocks += source.blocks[:num_blocks]
        table.digests += source.digests[:num_blocks]
        table.num_computed = num_blocks * BLOCK_SIZE
        for block in table.blocks:
            self._owners[block] += 1

    def reachable_slots(self, table: BlockTable) -> int:
        return (len(table.blocks) + self.num_free) * BLOCK_SIZE

    def reserve(self, table: BlockTable, num_slots: int, keep_free: int = 0) -> bool:
        """Grows the table to hold this many slots, or leaves it as it is and returns False."""
        if num_slots + keep_free * BLOCK_SIZE > self.reachable_slots(table):
            return False
        while len(table.blocks) * BLOCK_SIZE < num_slots:
            if self._empty:
                block = self._empty.pop()
            else:
                block, _ = self._reusable.popitem(last=False)
                del self._block_by_digest[self._offered.pop(block)[0]]
            self._owners[block] = 1
            table.blocks.append(block)
        return True

    def commit(self, table: BlockTable, tokens: Sequence[int], num_computed: int) -> None:
        """Records progress, returns the blocks that only guesses used, and offers full blocks for reuse."""
        table.num_computed = num_computed
        self._shrink(table, count_blocks(len(tokens)))
        while len(table.digests) < num_computed // BLOCK_SIZE:
            block, digest = table.blocks[len(table.digests)], _next_digest(table, tokens)
            table.digests.append(digest)
            if not table.is_forgotten and self._block_by_digest.setdefault(digest, block) == block:
                self._offered[block] = digest, table.scope

    def release(self, table: BlockTable) -> None:
        self._shrink(table, 0)
        table.num_computed = 0
        table.digests.clear()

    def forget(self, owner: bytes) -> None:
        """Withdraws the prefixes of every scope that starts so. A block in use is emptied when it is released."""
        for block in [block for block, (_, scope) in self._offered.items() if scope.startswith(owner)]:
            del self._block_by_digest[self._offered.pop(block)[0]]
            if block in self._reusable:
                del self._reusable[block]
                self._empty.append(block)

    def _shrink(self, table: BlockTable, num_blocks: int) -> None:
        # From the end, so that a prefix's tail is evicted before its head.
        while len(table.blocks) > num_blocks:
            block = table.blocks.pop()
            self._owners[block] -= 1
            if self._owners[block] == 0:
                if block in self._offered:
                    self._reusable[block] = None
                else:
                    self._empty.append(block)


def _next_digest(table: BlockTable, tokens: Sequence[int]) -> bytes:
    start = len(table.digests) * BLOCK_SIZE
    before = table.digests[-1] if table.digests else table.scope
    return hash_tokens(before, tokens[start : start + BLOCK_SIZE])
