"""Pools of pages that are attached to some of a cache's blocks. No tensors."""

from collections import Counter, OrderedDict
from typing import NamedTuple

from outrider.core.block_manager import count_blocks

STATES_PER_TABLE = 2  # the one that its passes start from, and the one that they save


class PoolSize(NamedTuple):
    """Of the pools beside a cache's blocks."""

    window: int  # the most positions that a token reads from window pages, its own included
    num_pages: int  # window pages, each of one block's slots
    num_states: int = 0  # state pages

    @property
    def num_behind(self) -> int:
        """How many blocks before its own a token reads at most."""
        return count_blocks(self.window - 1)


class PagePool:
    """A page that no table holds can stay on its block, for a later prefix hit, until another block needs it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.first_unused = 0  # as `BlockManager.first_unused`
        self.pages: dict[int, int] = {}  # by block
        self.changes: dict[int, int] = {}  # by block: the entries of the device's map that are out of date
        self._holders = Counter[int]()  # by block
        self._empty = list(range(size))[::-1]
        self._reusable: OrderedDict[int, None] = OrderedDict()  # the blocks whose pages nobody holds, oldest first

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._reusable)

    def hold(self, block: int) -> None:
        """A block without a page takes a free one."""
        if block not in self.pages:
            if not self._empty:
                self.detach(next(iter(self._reusable)))
            page = self.pages[block] = self._empty.pop()
            self.first_unused = max(self.first_unused, page + 1)
            self.changes[block] = self._entry(page)
        self._reusable.pop(block, None)
        self._holders[block] += 1

    def release(self, block: int, *, is_reusable: bool) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            self._reusable[block] = None
            if not is_reusable:
                self.detach(block)

    def detach(self, block: int) -> None:
        """Frees the block's page, which nobody may hold. The device is not told, since no pass reads that far back."""
        if block in self.pages:
            del self._reusable[block]
            self._empty.append(self.pages.pop(block))

    def _entry(self, page: int) -> int:
        return page


class StatePool(PagePool):
    """Its entries are those of `StateLayerCache.state_pages`. A new page asks the next passes to save the state."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.saved: set[int] = set()  # the blocks whose pages have their states

    def mark_saved(self, block: int) -> None:
        self.saved.add(block)
        self.changes[block] = 1 + self.pages[block]

    def detach(self, block: int) -> None:
        if block in self.pages:
            self.saved.discard(block)
            self.changes[block] = 0
        super().detach(block)

    def _entry(self, page: int) -> int:
        return -1 - page
