"""Copies a version of the draft from a server into a folder."""

import hashlib
from pathlib import Path, PurePosixPath

from outrider.errors import StartupError
from outrider_services.tools.admin_client.client import AdminClient
from outrider_services.tools.admin_client.export_folder import filling
from outrider_services.tools.errors import CommandError


def download_draft(admin: AdminClient, version: str, folder: Path, *, as_speculators: bool = False) -> None:
    """The folder gets all of the files or none, and nothing in it is overwritten."""
    files = admin.get("drafts", version, "files")["files"]
    try:
        with filling(folder) as partial:
            for file in files:
                checksum = _download(admin, version, file["name"], partial)
                if file["sha256"] not in (None, checksum):
                    raise CommandError(f"{version} is damaged: the checksum of its {file['name']} is wrong")
            if as_speculators:
                _convert(partial, _find_target(admin))
    except OSError as error:
        raise CommandError(f"cannot write {folder}: {error.strerror}") from None


def _find_target(admin: AdminClient) -> str:
    """Returns the name by which the target is loaded. It may be served under another."""
    for replica in admin.replicas("target"):
        return str(replica["source"])
    raise CommandError("the speculators layout names the target, and no target is up")


def _convert(folder: Path, target: str) -> None:
    from outrider.speculative.versions.export import rewrite_as_speculators

    try:
        rewrite_as_speculators(folder, target)
    except StartupError as error:
        raise CommandError(str(error)) from None


def _download(admin: AdminClient, version: str, name: str, folder: Path) -> str:
    digest, relative = hashlib.sha256(), PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise CommandError(f"the server listed the file {name!r:.100}, which is outside the folder")
    (folder / relative).parent.mkdir(parents=True, exist_ok=True)
    route = "drafts", version, "files", *relative.parts
    with (folder / relative).open("wb") as file:
        while piece := admin.send("GET", *route, params={"offset": file.tell()}).content:
            digest.update(piece)
            file.write(piece)
    return digest.hexdigest()
