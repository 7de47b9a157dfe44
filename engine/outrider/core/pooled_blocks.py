"""The block manager of a model with sliding or DeltaNet layers, which keep only recent tokens. No tensors.

Blocks are given out as ever. Those layers' memory is in smaller pools of pages, which `TablePages` attaches to them.
"""

from collections.abc import Iterable, Sequence

from outrider.core.block_manager import BLOCK_SIZE, BlockManager, BlockTable
from outrider.core.page_pool import STATES_PER_TABLE, PoolSize
from outrider.core.table_pages import TablePages, WriteMaps

_TEMPLATE_TOKENS = 8  # a chat's next turn may differ in so many of the prompt's last tokens, such as <think>
_FIRST_SPARSE_POWER = 4  # a prompt's states are also kept after 16 blocks, 32, 64 and so on


class PooledBlockManager(BlockManager):
    def __init__(self, num_blocks: int, size: PoolSize, write: WriteMaps) -> None:
        super().__init__(num_blocks)
        self.pages = TablePages(size, write)
        self._plans: list[tuple[BlockTable, list[int], int]] = []  # the arguments of `confirm_states`, for one pass

    @property
    def unused_pages(self) -> range:
        return range(self.pages.windows.first_unused, self.pages.windows.size)

    def describe(self) -> dict[str, int]:
        """`free_blocks` is cut to the free share of the fullest pool, since that is what requests wait for."""
        windows, states = self.pages.windows, self.pages.states
        free_blocks = min(self.num_free, self.num_blocks * windows.num_free // windows.size)
        pools = {"free_window_pages": windows.num_free, "total_window_pages": windows.size}
        if max_tables := states.size // STATES_PER_TABLE:
            free_blocks = min(free_blocks, self.num_blocks * (max_tables - self.pages.num_tables) // max_tables)
            pools |= {"free_state_pages": states.num_free, "total_state_pages": states.size}
        return super().describe() | {"free_blocks": free_blocks} | pools

    def is_short(self, count: int) -> bool:
        return super().is_short(count) or self.pages.windows.num_free < count

    def reuse_prefix(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """The hit is cut back to where the table can resume."""
        super().reuse_prefix(table, tokens)
        num_matched, boundary = len(table.blocks), self.pages.find_boundary(table.blocks)
        self._shrink(table, boundary)
        del table.block_hashes[boundary:]
        table.num_computed = boundary * BLOCK_SIZE
        # Where this prompt parts from an earlier one, a third is likely to part from both.
        end = max(0, len(tokens) - table.first_token - _TEMPLATE_TOKENS) // BLOCK_SIZE
        sparse = [1 << power for power in range(_FIRST_SPARSE_POWER, end.bit_length())]
        self.pages.start(table, boundary, (boundary, num_matched, end, *sparse[::-1]))

    def can_share(self, source: BlockTable, num_blocks: int) -> bool:
        return source.pages is not None and source.pages.boundary <= num_blocks

    def share_prefix(self, table: BlockTable, source: BlockTable, num_blocks: int) -> None:
        assert source.pages is not None
        super().share_prefix(table, source, num_blocks)
        self.pages.start(table, source.pages.boundary, source.pages.checkpoints)

    def reserve_room(self, table: BlockTable, num_slots: int, room: int) -> int:
        if room := super().reserve_room(table, num_slots, min(room, self.pages.count_room(table, num_slots))):
            self.pages.attach(table, num_slots + room)
        return room

    def cache_full_blocks(self, table: BlockTable, tokens: Sequence[int], num_computed: int) -> None:
        """A block replaces an equal one that has lost its pages. Otherwise that prefix would never be hit again."""
        first = len(table.block_hashes)
        super().cache_full_blocks(table, tokens, num_computed)
        for index in () if table.is_forgotten else range(first, len(table.block_hashes)):
            block, block_hash = table.blocks[index], table.block_hashes[index]
            if (earlier := self._block_by_hash[block_hash]) != block and not self.pages.can_end_prefix(earlier):
                self._withdraw(earlier)
                self._block_by_hash[block_hash], self._offered[block] = block, (block_hash, table.scope)

    def release(self, table: BlockTable) -> None:
        if table.pages:
            self.pages.stop(table)
        super().release(table)

    def flush(self) -> None:
        self.pages.flush()

    def prepare_pass(self, chunks: Iterable[tuple[BlockTable, int]]) -> None:
        ends = [(table, table.num_computed + num_tokens) for table, num_tokens in chunks if self.pages.states.size]
        self._plans = [(table, self.pages.plan_states(table, end), end) for table, end in ends]
        self.pages.flush()

    def confirm_pass(self) -> None:
        while self._plans:
            self.pages.confirm_states(*self._plans.pop())

    def _uncache(self, block: int) -> None:
        super()._uncache(block)
        if not self._ref_counts[block]:
            self.pages.detach(block)

    def _shrink(self, table: BlockTable, num_blocks: int) -> None:
        dropped = table.blocks[num_blocks:]
        if table.pages and dropped:
            self.pages.trim(table, num_blocks)
        super()._shrink(table, num_blocks)
        for block in dropped:
            if not self._ref_counts[block] and block not in self._offered:
                self.pages.detach(block)
