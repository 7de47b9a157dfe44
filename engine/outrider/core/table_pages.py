"""Which window pages and state pages each block table holds, as it moves along its sequence. No tensors.

A boundary is a place between two blocks, named by the number of blocks before it. A table can resume at one if the
window pages just before it are attached and, with DeltaNet layers, the state there is saved.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from outrider.core.block_manager import BLOCK_SIZE, BlockTable, HeldPages, count_blocks
from outrider.core.page_pool import STATES_PER_TABLE, PagePool, PoolSize, StatePool

WriteMaps = Callable[[Mapping[int, int], Mapping[int, int]], None]  # takes new window and state entries, by block


class TablePages:
    def __init__(self, size: PoolSize, write: WriteMaps) -> None:
        self.windows, self.states = PagePool(size.num_pages), StatePool(size.num_states)
        self.num_tables = 0
        self._num_behind = size.num_behind
        self._write = write

    def find_boundary(self, blocks: Sequence[int]) -> int:
        """Returns the last boundary in these computed blocks at which a table can resume."""
        found = num_attached = 0
        for boundary, block in enumerate(blocks, 1):
            num_attached = num_attached + 1 if block in self.windows.pages else 0
            if num_attached >= min(boundary, self._num_behind) and self._has_state(block):
                found = boundary
        return found

    def can_end_prefix(self, block: int) -> bool:
        return block in self.windows.pages and self._has_state(block)

    def start(self, table: BlockTable, boundary: int, checkpoints: Sequence[int]) -> None:
        """The table's computed blocks must have their pages, from the first that a pass from `boundary` reads."""
        end = table.num_computed // BLOCK_SIZE
        table.pages = HeldPages(boundary, end, checkpoints)
        self.num_tables += 1
        for block in table.blocks[self._first_read(boundary) : end]:
            self.windows.hold(block)
        if boundary and self.states.size:
            self._hold_state(table, boundary)

    def has_room(self, table: BlockTable, lengths: Sequence[int]) -> bool:
        """Whether sequences of these lengths can start, and leave the others a page each. The first is the table's."""
        num_others, num_held = self.num_tables, 0
        if held := table.pages:
            num_others, num_held = num_others - 1, held.end - self._first_read(held.boundary)
        if 0 < self.states.size < STATES_PER_TABLE * (num_others + len(lengths)):
            return False
        num_needed = sum(min(count_blocks(length), self._num_behind + 1) for length in lengths)
        return max(0, num_needed - num_held) + num_others <= self.windows.num_free

    def attach(self, table: BlockTable, num_slots: int) -> int:
        """Attaches free window pages to the table's blocks, up to so many slots. Returns how many of them have one."""
        held = _held(table)
        while held.end * BLOCK_SIZE < num_slots and self.windows.num_free:
            self.windows.hold(table.blocks[held.end])
            held.end += 1
        return min(num_slots, held.end * BLOCK_SIZE)

    def count_room(self, table: BlockTable, num_slots: int) -> int:
        """Returns how many draft tokens after these slots can have pages. The token that follows them needs one too."""
        end = _held(table).end * BLOCK_SIZE
        if end < num_slots:
            return 0
        return max(0, end - 1 - num_slots, end + (self.windows.num_free - self.num_tables) * BLOCK_SIZE - num_slots)

    def slide(self, table: BlockTable, first_slot: int) -> None:
        """Releases what the table no longer reads, given that no later pass of it starts before this slot."""
        held = _held(table)
        boundary = self._latest_boundary(table, first_slot // BLOCK_SIZE)
        if boundary == held.boundary:
            return
        if self.states.size:
            self._hold_state(table, boundary)
            for passed in [each for each in held.states if each < boundary]:
                self._release_state(table, passed, is_reusable=passed in held.checkpoints)
        self._release_windows(table, range(self._first_read(held.boundary), self._first_read(boundary)))
        held.boundary = boundary

    def plan_states(self, table: BlockTable, num_slots: int) -> list[int]:
        """For a pass that commits at least so many slots. Returns the boundaries whose states it is to save.

        A state that finds no page is left out, which only makes the next pass replay more.
        """
        held, last = _held(table), num_slots // BLOCK_SIZE
        if not self.states.size or (first := self._latest_boundary(table, last)) == last:
            return []
        for boundary in (last, *held.checkpoints):
            num_kept_free = 0 if boundary == last else self.num_tables - 1
            if first < boundary <= last and self.states.num_free > num_kept_free:
                self._hold_state(table, boundary)
        return [boundary for boundary in held.states if boundary > first]

    def confirm_states(self, table: BlockTable, planned: Iterable[int], num_slots: int) -> None:
        """The pass that they were planned for has committed so many slots, or will before the next `flush` acts."""
        for boundary in planned:
            if boundary * BLOCK_SIZE <= num_slots and boundary in _held(table).states:
                self.states.mark_saved(table.blocks[boundary - 1])

    def trim(self, table: BlockTable, num_blocks: int) -> None:
        held = _held(table)
        # From the end, so that a prefix's tail is evicted before its head.
        self._release_windows(table, range(max(num_blocks, self._first_read(held.boundary)), held.end)[::-1])
        held.end = min(held.end, num_blocks)

    def stop(self, table: BlockTable) -> None:
        for boundary in sorted(_held(table).states):
            self._release_state(table, boundary, is_reusable=True)
        self.trim(table, 0)
        table.pages = None
        self.num_tables -= 1

    def detach(self, block: int) -> None:
        self.windows.detach(block)
        self.states.detach(block)

    def flush(self) -> None:
        """Queues the changes to the device's maps."""
        if self.windows.changes or self.states.changes:
            self._write(self.windows.changes, self.states.changes)
            self.windows.changes, self.states.changes = {}, {}

    def _has_state(self, block: int) -> bool:
        return not self.states.size or block in self.states.saved

    def _first_read(self, boundary: int) -> int:
        return max(0, boundary - self._num_behind)

    def _latest_boundary(self, table: BlockTable, limit: int) -> int:
        """Another table may have saved the state, in a block that they share. A pass would start from there too."""
        earliest = _held(table).boundary
        while limit > earliest and not self._has_state(table.blocks[limit - 1]):
            limit -= 1
        return max(limit, earliest)

    def _hold_state(self, table: BlockTable, boundary: int) -> None:
        if boundary not in (states := _held(table).states):
            states.append(boundary)
            self.states.hold(table.blocks[boundary - 1])

    def _release_state(self, table: BlockTable, boundary: int, *, is_reusable: bool) -> None:
        _held(table).states.remove(boundary)
        block = table.blocks[boundary - 1]
        self.states.release(block, is_reusable=is_reusable and block in self.states.saved)

    def _release_windows(self, table: BlockTable, indices: range) -> None:
        """With DeltaNet layers, a page is of use only just before a saved state."""
        for index in indices:
            is_reusable = not self.states.size or any(
                map(self._has_state, table.blocks[index : index + self._num_behind])
            )
            self.windows.release(table.blocks[index], is_reusable=is_reusable)


def _held(table: BlockTable) -> HeldPages:
    assert table.pages is not None
    return table.pages
