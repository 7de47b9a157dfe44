"""`outrider drafts`. Every command of the CLI imports this file, so it stays light."""

from pathlib import Path
from typing import Annotated, Any

import typer

from outrider.outputs import BASE_VERSION
from outrider_services.admin.options import DEFAULT_URL, AdminKey, AsJson, Url
from outrider_services.command_error import exiting_on_error

drafts = typer.Typer(help="List, pin, roll back and export the versions of a server's draft.", no_args_is_help=True)
_Version = Annotated[str, typer.Argument(help="Such as v3, or base for the untrained draft.")]


@drafts.command("list")
def list_versions(url: Url = DEFAULT_URL, admin_key: AdminKey = None, as_json: AsJson = False) -> None:
    """Show each version, with its acceptance beside its parent's."""
    from outrider_services.admin.client import AdminClient
    from outrider_services.admin.display import print_drafts, print_json

    with exiting_on_error():
        (print_json if as_json else print_drafts)(AdminClient(url, admin_key).get("drafts"))


@drafts.command()
def pin(version: _Version, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Serve this version until it is unpinned. Nothing is promoted or rolled back meanwhile."""
    _change(url, admin_key, "pin", version=version)


@drafts.command()
def unpin(url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Return to the version that served before the pin, and to learning."""
    _change(url, admin_key, "unpin")


@drafts.command()
def rollback(url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Return to the previous version. The active one is never promoted again."""
    _change(url, admin_key, "rollback")


@drafts.command()
def export(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    version: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the active one.")] = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Write a version as a model folder that transformers and vLLM load."""
    from outrider_services.admin.client import AdminClient
    from outrider_services.admin.download import download_draft

    with exiting_on_error():
        admin = AdminClient(url, admin_key)
        version = version or admin.get("drafts")["active"] or BASE_VERSION
        download_draft(admin, version, folder)
    typer.echo(f"Exported {version} to {folder}")


def _change(url: str, admin_key: str | None, action: str, **body: Any) -> None:
    from outrider_services.admin.client import AdminClient

    with exiting_on_error():
        admin = AdminClient(url, admin_key)
        result = admin.post("drafts", action, **body)
        admin.wait_until_serving(result["active"])
    typer.echo(f"Serving {result['active']}{', pinned' if result['pinned'] else ''}")
