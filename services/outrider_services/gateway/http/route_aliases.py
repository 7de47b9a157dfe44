"""Lets every route be reached with a trailing slash, and every GET route with HEAD."""

from starlette.types import ASGIApp, Receive, Scope, Send

_PAGES = ("/docs",)  # their relative links depend on the slash, so each has a route for both spellings


class RouteSpellings:
    """A redirect would not do: it leads out of a proxy's path prefix, and clients drop a body or a key on the way."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            # A copy, since the server leaves out the reply's body only while its own scope says HEAD.
            scope = {**scope, "method": "GET" if scope["method"] == "HEAD" else scope["method"]}
            if (path := scope["path"].rstrip("/")) not in ("", scope.get("root_path"), *_PAGES):
                scope["path"] = path
        await self._app(scope, receive, send)
