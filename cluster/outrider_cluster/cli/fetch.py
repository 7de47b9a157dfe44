"""`outrider fetch`."""

from typing import Annotated

import typer

from outrider.errors import StartupError
from outrider_cluster.config.paths import expand_home
from outrider_services.tools.errors import CommandError, exiting_on_error


def fetch(
    models: Annotated[list[str], typer.Argument(help="Hub names, as --target and --draft take them.")],
    tokenizer: Annotated[str | None, typer.Option(metavar="NAME", help="Also this tokenizer, as in serve.")] = None,
    lora: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Also this LoRA adapter, or several.")] = None,
    download_dir: Annotated[
        str | None, typer.Option(metavar="DIR", envvar="OUTRIDER_DOWNLOAD_DIR", help="Another cache, as in serve.")
    ] = None,
) -> None:
    """Download models into the cache (HF_HOME), for a server that cannot reach the hub. Prints their paths."""
    from outrider.models.hub import fetch_model, use_download_dir
    from outrider.models.lora.hub import fetch_adapter
    from outrider.models.tokenizer_files import fetch_separate_tokenizer
    from outrider.speculative.registry import BUILT_IN

    with exiting_on_error():
        try:
            use_download_dir(expand_home(download_dir).absolute() if download_dir else None)
            for name in map(str.strip, ",".join(models).split(",")):
                if name not in BUILT_IN:
                    typer.echo(fetch_model(name, complete_cache=True))
            for name in lora or ():
                typer.echo(fetch_adapter(name))
            if tokenizer:
                typer.echo(fetch_separate_tokenizer(tokenizer))
        except StartupError as error:
            raise CommandError(str(error)) from None
