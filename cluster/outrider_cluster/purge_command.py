"""`outrider purge`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from outrider.errors import StartupError
from outrider_cluster.addresses import without_credentials
from outrider_services.admin.options import DEFAULT_URL, AdminKey, Url
from outrider_services.command_error import CommandError, exiting_on_error


def purge(
    tenant: Annotated[str, typer.Argument(help="A name from the keys file, or 'default' on a server without one.")],
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Work on this state folder, with no server running.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The same, for the state that this settings file names.")
    ] = None,
) -> None:
    """Erase a tenant's logged requests, and delete the drafts that were trained on them."""
    from outrider_services.admin.client import AdminClient

    with exiting_on_error():
        if state_dir or config:
            result = _purge_directly(tenant, {"state_dir": state_dir, "config": config})
        else:
            result = AdminClient(url, admin_key).post("purge", tenant=tenant)
    drafts = ", ".join(result["drafts"]) or "none"
    typer.echo(f"Erased {result['records']} records of {tenant}. Drafts retired: {drafts}.")


def _purge_directly(tenant: str, flags: dict[str, Path | None]) -> dict[str, Any]:
    from outrider_cluster.plan import make_storage
    from outrider_cluster.settings import load_settings
    from outrider_learning import erasure
    from outrider_learning.errors import LearningError

    try:
        settings = load_settings({name: value for name, value in flags.items() if value})
        if not settings.state_dir.is_dir():
            raise CommandError(f"there is no state folder {settings.state_dir}")
        storage = make_storage(settings, "any", "any")
        folders = [storage.folder.with_name(name) for name in erasure.local_namespaces(storage)]
        if not storage.redis_url and not all((folder / "registry.sqlite").exists() for folder in folders):
            raise CommandError("this state's registry is in Redis; give its URL in OUTRIDER_REDIS or --config")
        typer.echo(f"Looking for drafts in {without_credentials(storage.store_url)}", err=True)
        return asdict(erasure.purge(storage, tenant))
    except (StartupError, LearningError) as error:
        raise CommandError(str(error)) from None
