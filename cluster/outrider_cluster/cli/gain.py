"""`outrider gain`. Every command of the CLI imports this file, so it stays light."""

from pathlib import Path
from typing import Annotated

import typer

from outrider_cluster.cli.server_options import AdminKey, AsJson, Url
from outrider_cluster.config.addresses import DEFAULT_URL
from outrider_services.tools.errors import CommandError, exiting_on_error


def gain(
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Measure again, even if the same drafts still serve.")
    ] = False,
    wait: Annotated[bool, typer.Option(help="Wait for a measurement that it has to ask for.")] = True,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw speed against requests served, as .png or .svg.")
    ] = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Show how much faster learning has made a running server, and what training has cost."""
    from outrider_services.tools.admin_client.client import AdminClient
    from outrider_services.tools.admin_client.display import print_gain, print_json
    from outrider_services.tools.admin_client.waiting import measure_gain
    from outrider_services.tools.bench.outputs import check_outputs, write_gain_plot

    with exiting_on_error():
        check_outputs(None, plot, None)
        admin, failure = AdminClient(url, admin_key), None
        answer = admin.get("gain")
        if refresh or not answer["current"]:
            try:
                answer = measure_gain(admin) if wait else admin.post("gain")
            except CommandError as error:
                failure = error  # older figures are still worth showing
            except KeyboardInterrupt:
                typer.echo("The measurement goes on. To see its result: outrider gain", err=True)
                raise typer.Exit(130) from None
        if answer["history"] or not failure:
            (print_json if as_json else print_gain)(answer)
        if plot and answer["history"]:
            write_gain_plot(answer["history"], plot)
        elif plot:
            failure = failure or CommandError(f"there is nothing to draw in {plot} yet")
        if failure:
            raise failure
