"""Implements CORS: the headers with which a browser lets a page from another origin call."""

from http import HTTPStatus

from aiohttp import web

from serving.calls import ID_HEADER
from serving.errors import ApiError
from serving.options import Options

ANY = "*"
ALWAYS_ALLOWED = {"accept", "accept-language", "content-language", "content-type"}
PREFLIGHT_SECONDS = 600  # for which a browser may keep the answer


def is_preflight(options: Options, request: web.Request) -> bool:
    asks = "Origin" in request.headers and "Access-Control-Request-Method" in request.headers
    return bool(options.allowed_origins) and request.method == "OPTIONS" and asks


def preflight(options: Options, request: web.Request) -> web.Response:
    """Says whether the request that a page is about to make may be made. It needs no API key."""
    method = request.headers["Access-Control-Request-Method"]
    listed = request.headers.get("Access-Control-Request-Headers", "").lower().split(",")
    names = {name.strip() for name in listed} - {""}
    for flag, requested, allowed in (
        ("origins", {request.headers["Origin"].lower()}, options.allowed_origins),
        ("methods", {method.lower()}, options.allowed_methods),
        ("headers", names - ALWAYS_ALLOWED, options.allowed_headers),
    ):
        refused = set() if ANY in allowed else requested - {item.lower() for item in allowed}
        if refused := refused or {item for item in requested if not _is_plain(item)}:
            raise ApiError(HTTPStatus.BAD_REQUEST, f"--allowed-{flag} lacks {min(refused)!r}.")
    answer = {"Allow-Methods": method, "Allow-Headers": ", ".join(sorted(names))}
    answer["Max-Age"] = str(PREFLIGHT_SECONDS)
    return web.Response(headers={f"Access-Control-{name}": value for name, value in answer.items()})


def headers(options: Options, request: web.Request) -> dict[str, str]:
    """Returns the CORS headers of every response to `request`, streams and errors too."""
    allowed, origin = options.allowed_origins, request.headers.get("Origin", "")
    if not allowed:
        return {}
    if not _is_plain(origin) or not {ANY, origin.lower()} & {each.lower() for each in allowed}:
        return {"Vary": "Origin"}
    credentials = {"Access-Control-Allow-Credentials": "true"} if options.allow_credentials else {}
    return {
        "Vary": "Origin",
        # A browser takes no wildcard together with credentials.
        "Access-Control-Allow-Origin": ANY if ANY in allowed and not credentials else origin,
        "Access-Control-Expose-Headers": f"{ID_HEADER}, retry-after",
        **credentials,
    }


def _is_plain(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable()
