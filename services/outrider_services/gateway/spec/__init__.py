"""The API's description: /openapi.json, and a page of it that can be read without a script."""

from importlib.resources import files

from fastapi import APIRouter
from pydantic_core import to_json

from outrider_services.gateway.http.responses import serve_static
from outrider_services.gateway.spec.document import build_document
from outrider_services.gateway.spec.page import render_page

_ROOT = "\0"  # stands for the way from the page to the server's root, so that one rendering serves both paths


def openapi_router() -> APIRouter:
    document = build_document()
    page = render_page(document, _ROOT)
    router = APIRouter()
    router.get("/openapi.json")(serve_static(to_json(document), "application/json"))
    for path, root in ("/docs", ""), ("/docs/", "../"):  # links are relative, so that they work under a path prefix
        router.get(path)(serve_static(page.replace(_ROOT, root).encode(), "text/html"))
    for name, media_type in ("page.css", "text/css"), ("page.js", "text/javascript"):
        router.get(f"/docs/{name}")(serve_static(files(__name__).joinpath(name).read_bytes(), media_type))
    return router
