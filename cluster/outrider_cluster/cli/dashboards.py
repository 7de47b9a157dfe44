"""`outrider dashboards`. Every command of the CLI imports this file, so it stays light."""

from typing import Annotated

import typer

from outrider_services.tools.errors import exiting_on_error

dashboards = typer.Typer(help="Install the Grafana dashboards.", no_args_is_help=True)


@dashboards.command()
def push(
    url: Annotated[
        str, typer.Option("--url", metavar="URL", envvar="GRAFANA_URL", help="Grafana, with USER:PASSWORD@ if need be.")
    ] = "http://127.0.0.1:3000",
    token: Annotated[
        str | None, typer.Option(metavar="TOKEN", envvar="GRAFANA_TOKEN", help="A service account's token.")
    ] = None,
) -> None:
    """Put the serving, speculation and learning dashboards in Grafana's Outrider folder, replacing older ones."""
    from outrider_services.tools.grafana.push import push_dashboards

    with exiting_on_error():
        for link in push_dashboards(url, token):
            typer.echo(link)
