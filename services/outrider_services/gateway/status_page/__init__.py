"""`GET /`: static files that call the same routes, with the same keys, as any other client."""

from importlib.resources import files

from fastapi import APIRouter

from outrider_services.gateway.http.responses import serve_static

_SCRIPTS = ("status.js", "chart.js", "playground.js", "api.js")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{name}": (name, "text/javascript") for name in _SCRIPTS},
}


def page_router() -> APIRouter:
    router = APIRouter()
    for path, (name, media_type) in _FILES.items():
        router.get(path)(serve_static(files(__name__).joinpath(name).read_bytes(), media_type))
    return router
