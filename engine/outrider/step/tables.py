"""Keeps the device's copy of a cache's block tables up to date, by sending only what has changed."""

from collections.abc import Iterable

from outrider.core.block_manager import BlockTable
from outrider.step.kernels import StepKernels, as_ints


class TableWriter:
    def __init__(self, kernels: StepKernels) -> None:
        self.tables = kernels.create_tables()
        self._kernels = kernels

    def write(self, tables: Iterable[tuple[int, BlockTable]]) -> None:
        """Takes tables with their rows. After a table's first write, the device counts its computed tokens itself."""
        rows: list[int] = []
        columns: list[int] = []
        blocks: list[int] = []
        counts: dict[int, int] = {}
        for row, table in tables:
            if table.num_written < len(table.blocks):
                if not table.num_written:
                    counts[row] = table.num_computed
                rows += [row] * (len(table.blocks) - table.num_written)
                columns += range(table.num_written, len(table.blocks))
                blocks += table.blocks[table.num_written :]
                table.num_written = len(table.blocks)
        if rows:
            self._kernels.write_blocks(self.tables, as_ints(rows), as_ints(columns), as_ints(blocks))
        if counts:
            self.write_computed(counts)

    def write_computed(self, counts: dict[int, int]) -> None:
        """Takes them by row."""
        self._kernels.write_computed(self.tables, as_ints(list(counts)), as_ints(list(counts.values())))
