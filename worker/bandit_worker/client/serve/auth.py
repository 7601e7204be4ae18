"""What a request must pass before the API sees it: the token, or without one the host."""

import hmac
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

NO_TOKEN = "Send the token in the header Authorization: Bearer TOKEN, or in X-API-Key."
NOT_LOCAL = "Without a token, only requests to localhost are served. Set BANDIT_SERVE__TOKEN."
UNAUTHORIZED = JSONResponse({"detail": NO_TOKEN}, 401, {"WWW-Authenticate": "Bearer"})
_FORBIDDEN = JSONResponse({"detail": NOT_LOCAL}, 403)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@lru_cache(maxsize=64)
def _names_loopback(host_header: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header.decode()}").hostname or "localhost")
    except ValueError:
        return False


class AuthMiddleware:
    def __init__(self, app: ASGIApp, public_app: ASGIApp, token: str | None) -> None:
        """`public_app` takes the requests that lack the token."""
        self._app, self._public_app, self._token = app, public_app, token.encode() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app_for(dict(scope["headers"]))(scope, receive, send)

    def _app_for(self, headers: dict[bytes, bytes]) -> ASGIApp:
        if not self._token:
            # Or a web page could reach this server through a name that it points at loopback.
            return self._app if _names_loopback(headers.get(b"host", b"")) else _FORBIDDEN
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(bearer, self._token):
            return self._app
        has_key = hmac.compare_digest(headers.get(b"x-api-key", b""), self._token)
        return self._app if has_key else self._public_app
