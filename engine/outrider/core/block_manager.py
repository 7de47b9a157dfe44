"""Which blocks of a paged KV cache belong to whom, and which hold a prefix worth reusing. No tensors."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

BLOCK_SIZE = 16
MAX_CACHED_NODES = 256  # of one request's tree, in any model's cache


def count_blocks(num_slots: int) -> int:
    return -(-num_slots // BLOCK_SIZE)


def cache_slot(blocks: Sequence[int], slot: int) -> int:
    """Returns the index in the whole cache of a sequence's slot."""
    return blocks[slot // BLOCK_SIZE] * BLOCK_SIZE + slot % BLOCK_SIZE


def hash_tokens(before: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(before + array("q", tokens).tobytes()).digest()


@dataclass(slots=True)
class HeldPages:
    """A table's share of the pools, in a cache that has any. A boundary is a number of blocks."""

    boundary: int  # its passes read nothing that a pass from this boundary would not
    end: int  # its blocks from this one on have no window pages yet
    checkpoints: Sequence[int]  # the boundaries whose states it leaves to the prefix cache, best first
    states: list[int] = field(default_factory=list)  # the boundaries whose state pages it holds


@dataclass
class BlockTable:
    """One sequence's share of a cache."""

    scope: bytes  # prefixes are shared only within a scope
    blocks: list[int] = field(default_factory=list)
    num_computed: int = 0  # tokens whose keys and values are in the cache
    # Of the full blocks. Each hash covers the scope and all tokens up to its block's end.
    block_hashes: list[bytes] = field(default_factory=list)
    first_token: int = 0  # the index of the request's token that its first slot holds
    num_written: int = 0  # how many of its blocks the device has been told
    is_forgotten: bool = False  # its tenant was purged, so none of its blocks is offered for reuse
    pages: HeldPages | None = None


class BlockManager:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.first_unused = 0  # no block from here on has ever been given out; they go in order
        self._ref_counts = [0] * num_blocks
        self._empty = list(range(num_blocks))[::-1]
        self._reusable: OrderedDict[int, None] = OrderedDict()  # free but still holding a prefix, oldest first
        self._block_by_hash: dict[bytes, int] = {}
        self._offered: dict[int, tuple[bytes, bytes]] = {}  # by block in the prefix cache: its hash and its scope

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._reusable)

    @property
    def unused_pages(self) -> range:
        """The window pages that have never been given out."""
        return range(0)

    def describe(self) -> dict[str, int]:
        return {"free_blocks": self.num_free, "total_blocks": self.num_blocks}

    def is_short(self, count: int) -> bool:
        """Whether so many tables could not grow by a block each."""
        return self.num_free < count

    def reuse_prefix(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Starts an empty table on cached blocks. The last token is always left to compute, for its logits."""
        while table.first_token + table.num_computed + BLOCK_SIZE < len(tokens):
            block_hash = _next_block_hash(table, tokens)
            block = self._block_by_hash.get(block_hash)
            if block is None:
                return
            self._reusable.pop(block, None)
            self._ref_counts[block] += 1
            table.blocks.append(block)
            table.block_hashes.append(block_hash)
            table.num_computed += BLOCK_SIZE

    def can_share(self, source: BlockTable, num_blocks: int) -> bool:
        """Whether the source still has all that a table would need to go on from its first blocks."""
        return True

    def share_prefix(self, table: BlockTable, source: BlockTable, num_blocks: int) -> None:
        """Starts an empty table on the first blocks of another, which must be full and computed."""
        table.blocks += source.blocks[:num_blocks]
        table.block_hashes += source.block_hashes[:num_blocks]
        table.num_computed = num_blocks * BLOCK_SIZE
        for block in table.blocks:
            self._ref_counts[block] += 1

    def reachable_slots(self, table: BlockTable) -> int:
        """Returns how many slots the table would have if it took every free block."""
        return (len(table.blocks) + self.num_free) * BLOCK_SIZE

    def reserve(self, table: BlockTable, num_slots: int, keep_free: int = 0) -> bool:
        """Grows the table to hold this many slots, or leaves it as it is and returns False."""
        if num_slots <= len(table.blocks) * BLOCK_SIZE and not keep_free:
            return True
        if num_slots + keep_free * BLOCK_SIZE > self.reachable_slots(table):
            return False
        while len(table.blocks) * BLOCK_SIZE < num_slots:
            if self._empty:
                block = self._empty.pop()
                if block == self.first_unused:
                    self.first_unused += 1
            else:
                block, _ = self._reusable.popitem(last=False)
                self._uncache(block)
            self._ref_counts[block] = 1
            table.blocks.append(block)
        return True

    def reserve_room(self, table: BlockTable, num_slots: int, room: int) -> int:
        """Reserves up to `room` slots for draft tokens after the first `num_slots`. Returns how many there are."""
        if not self.reserve(table, num_slots + room):
            room = self.reachable_slots(table) - num_slots
            self.reserve(table, num_slots + room)
        return room

    def trim(self, table: BlockTable, num_slots: int) -> None:
        """Frees the blocks beyond so many slots, which only rejected draft tokens used."""
        self._shrink(table, count_blocks(num_slots))

    def cache_full_blocks(self, table: BlockTable, tokens: Sequence[int], num_computed: int) -> None:
        """Offers them for reuse. A pass that is only queued counts as computed, since any reader is queued after it."""
        while len(table.block_hashes) < num_computed // BLOCK_SIZE:
            if table.first_token + (len(table.block_hashes) + 1) * BLOCK_SIZE > len(tokens):
                return  # the host has yet to see its last tokens, or the reply has ended before them
            block, block_hash = table.blocks[len(table.block_hashes)], _next_block_hash(table, tokens)
            table.block_hashes.append(block_hash)
            if not table.is_forgotten and self._block_by_hash.setdefault(block_hash, block) == block:
                self._offered[block] = block_hash, table.scope

    def release(self, table: BlockTable) -> None:
        self._shrink(table, 0)
        table.num_computed = 0
        table.block_hashes.clear()

    def forget(self, owner: bytes) -> None:
        """Uncaches the prefixes of every scope that starts with `owner`. A block in use is emptied once released."""
        for block in [block for block, (_, scope) in self._offered.items() if scope.startswith(owner)]:
            self._withdraw(block)

    def flush(self) -> None:
        """Tells the device which pages the blocks now have. It must come before any pass or move that uses them."""

    def prepare_pass(self, chunks: Iterable[tuple[BlockTable, int]]) -> None:
        """As `flush`, just before a pass of the whole model that computes so many more tokens of these tables."""

    def confirm_pass(self) -> None:
        """That pass has been queued whole. If it failed or was interrupted, the states that it was to save are lost."""

    def _withdraw(self, block: int) -> None:
        self._uncache(block)
        if block in self._reusable:
            del self._reusable[block]
            self._empty.append(block)

    def _uncache(self, block: int) -> None:
        del self._block_by_hash[self._offered.pop(block)[0]]

    def _shrink(self, table: BlockTable, num_blocks: int) -> None:
        # From the end, so that a prefix's tail is evicted before its head.
        while len(table.blocks) > num_blocks:
            block = table.blocks.pop()
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._offered:
                    self._reusable[block] = None
                else:
                    self._empty.append(block)
        table.num_written = min(table.num_written, num_blocks)


def _next_block_hash(table: BlockTable, tokens: Sequence[int]) -> bytes:
    start = table.first_token + len(table.block_hashes) * BLOCK_SIZE
    before = table.block_hashes[-1] if table.block_hashes else table.scope
    return hash_tokens(before, tokens[start : start + BLOCK_SIZE])
