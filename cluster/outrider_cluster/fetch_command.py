"""`outrider fetch`."""

from typing import Annotated

import typer

from outrider.errors import StartupError
from outrider_services.command_error import CommandError, exiting_on_error


def fetch(models: Annotated[list[str], typer.Argument(help="Hub names.")]) -> None:
    """Download models into the cache (HF_HOME), for a server that cannot reach the hub. Prints their folders."""
    from outrider.hub import fetch_model

    with exiting_on_error():
        try:
            for model in models:
                typer.echo(fetch_model(model))
        except StartupError as error:
            raise CommandError(str(error)) from None
