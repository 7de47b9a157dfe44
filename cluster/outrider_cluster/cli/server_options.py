"""The options of every command that calls a running server."""

from typing import Annotated

import typer

Url = Annotated[str, typer.Option("--url", metavar="URL", envvar="OUTRIDER_URL", help="The server.")]
AdminKey = Annotated[
    str | None,
    typer.Option(metavar="KEY", envvar="OUTRIDER_ADMIN_KEY", help="Its admin key, unless it made one on this machine."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the server's answer as JSON.")]
Drafter = Annotated[
    str | None, typer.Option(metavar="NAME", help="model, eagle, mtp or medusa. Default: the main one.")
]
Domain = Annotated[str | None, typer.Option(metavar="NAME", help="A domain's draft, in place of the shared one.")]
