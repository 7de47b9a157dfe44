"""Tables and progress bars. Their text is never read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, title=title, title_justify="left")
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def progress_bar(console: Console, *, has_total: bool = True) -> Progress:
    count = [MofNCompleteColumn()] if has_total else []
    columns = TextColumn("{task.description}", markup=False), BarColumn(), *count, TimeElapsedColumn()
    # Each redraw takes time from a server that shares these cores.
    return Progress(*columns, console=console, refresh_per_second=0.5, transient=True, disable=not console.is_terminal)
