"""How a command other than `serve` fails."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer


class CommandError(Exception):
    """The command cannot go on. The message is one line that names the cause."""


@contextmanager
def exiting_on_error(status: int = 1) -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(status) from None
