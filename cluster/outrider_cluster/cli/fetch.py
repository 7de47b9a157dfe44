"""`outrider fetch`."""

from typing import Annotated

import typer

from outrider.errors import StartupError
from outrider_services.tools.errors import CommandError, exiting_on_error


def fetch(models: Annotated[list[str], typer.Argument(help="Hub names, as --target and --draft take them.")]) -> None:
    """Download models into the cache (HF_HOME), for a server that cannot reach the hub. Prints their paths."""
    from outrider.models.hub import fetch_model
    from outrider.speculative.registry import BUILT_IN

    with exiting_on_error():
        try:
            for name in map(str.strip, ",".join(models).split(",")):
                if name not in BUILT_IN:
                    typer.echo(fetch_model(name, complete_cache=True))
        except StartupError as error:
            raise CommandError(str(error)) from None
