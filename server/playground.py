"""Serves the playground's page, script and style sheet."""

from pathlib import Path

from starlette.responses import FileResponse, Response

from server.wire import new_router

router = new_router("Playground")
_ASSETS = Path(__file__).with_name("assets")
# Were model text ever to become markup, it could still run and fetch nothing.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def _serve(path: str, name: str, media_type: str) -> None:
    @router.get(path, include_in_schema=False)
    async def asset() -> Response:
        return FileResponse(_ASSETS / name, headers=_HEADERS, media_type=media_type)


_serve("/playground", "playground.html", "text/html")
_serve("/playground.js", "playground.js", "text/javascript")
_serve("/playground.css", "playground.css", "text/css")
