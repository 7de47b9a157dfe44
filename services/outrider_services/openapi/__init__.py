"""The API's description: /openapi.json, and a page of it that needs no script."""

from importlib.resources import files

from fastapi import APIRouter
from jinja2 import Template
from pydantic_core import to_json

from outrider_services.openapi.document import build_document
from outrider_services.static import serve_static


def openapi_router() -> APIRouter:
    document = build_document()
    page = Template(files(__name__).joinpath("page.html").read_text(), autoescape=True).render(document)
    router = APIRouter()
    router.get("/openapi.json")(serve_static(to_json(document), "application/json"))
    router.get("/docs")(serve_static(page.encode(), "text/html"))
    return router
