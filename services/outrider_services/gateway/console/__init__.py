"""`GET /`: the console. It is static files that call the same routes, with the same keys, as any other client."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter

from outrider_services.gateway.http.responses import serve_static

_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}


def console_router() -> APIRouter:
    router, folder = APIRouter(), files(__name__)
    router.get("/")(serve_static(folder.joinpath("index.html").read_bytes(), "text/html"))
    for file in folder.iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            router.get(f"/page/{file.name}")(serve_static(file.read_bytes(), media_type))
    return router
