"""What both servers refuse: foreign hosts, cross-site writes, strangers without the token, and large bodies."""

import ipaddress
import secrets
import socket
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, RedirectResponse, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vision_cli.errors import VisionError

MAX_REQUEST_BYTES = 64 * 2**20
LEAST_TOKEN_LENGTH = 8
_COOKIE = "vision_token"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, hosts: frozenset[str], policy: str) -> None:
        self._app, self._token, self._hosts, self._policy = app, token, hosts, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received = 0

        async def counted() -> Message:  # A chunked body states no length.
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MAX_REQUEST_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def hardened(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = {
                    "X-Content-Type-Options": "nosniff",
                    "Referrer-Policy": "same-origin",
                    "Content-Security-Policy": self._policy,
                }
                MutableHeaders(scope=message).update(headers)
            await send(message)

        return await (self._answer(Request(scope)) or self._app)(scope, counted, hardened)

    def _answer(self, request: Request) -> Response | None:
        """The response that takes the place of the app's, if any."""
        headers, host = request.headers, request.headers.get("host", "")
        if not self._knows(host):
            return _refusal(400, "Unknown host. To reach this server by that name, start it with --allow-host NAME.")
        if request.method not in ("GET", "HEAD"):
            foreign = "origin" in headers and headers["origin"].partition("://")[2] != host
            if foreign or headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
                return _refusal(403, "Requests from other sites are refused.")
        if self._token and request.scope["path"] != "/health":
            if request.method == "GET" and self._is_token(request.query_params.get("token")):
                # Traded for a cookie, so that the token leaves the address bar.
                query = request.url.remove_query_params("token").query
                path = "/" + request.scope["path"].lstrip("/\\")  # Two slashes would name another site.
                response = RedirectResponse(f"{path}?{query}".rstrip("?"), 303)
                response.set_cookie(
                    _COOKIE, self._token, httponly=True, samesite="lax", secure=request.url.scheme == "https"
                )
                return response
            bearer = headers.get("authorization", "").removeprefix("Bearer ")
            if not (self._is_token(bearer) or self._is_token(request.cookies.get(_COOKIE))):
                return _refusal(401, "Send 'Authorization: Bearer TOKEN', or in a browser open /?token=TOKEN once.")
        if int(headers.get("content-length") or 0) > MAX_REQUEST_BYTES:
            return _refusal(413, _TOO_LARGE)
        return None

    def _knows(self, host: str) -> bool:
        """A name that is not ours may be an attacker's, rebound to this address. A bare address cannot be."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return is_loopback(name) or name in self._hosts or (bool(self._token) and bool(ipaddress.ip_address(name)))
        except ValueError:
            return False

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(errors="replace"), (self._token or "").encode())


_TOO_LARGE = f"A request may hold at most {MAX_REQUEST_BYTES // 2**20} MiB."


def _refusal(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)


class Listener:
    """A bound socket. It is made first, so that a bad address is refused before a model is loaded."""

    def __init__(self, host: str, port: int, token: str | None, allowed_hosts: list[str]) -> None:
        if token is not None and len(token) < LEAST_TOKEN_LENGTH:
            raise VisionError(f"The token needs {LEAST_TOKEN_LENGTH} characters or more. Try `openssl rand -hex 24`.")
        if not token and not is_loopback(host):
            raise VisionError(f"Listening on {host} would let other machines in. Set VISION_TOKEN to a secret first.")
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise VisionError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
            ) from None
        # Accepted connections inherit this. Without it, every small reply waits 40 ms for an acknowledgement.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        own_names = [host, socket.gethostname()] if token else []
        self._token, self._hosts = token, frozenset(name.lower() for name in (*own_names, *allowed_hosts))
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"

    def serve(self, app: FastAPI) -> None:
        guarded = Guard(app, self._token, self._hosts, app.state.policy)
        # No access log: it would hold the token of a sign-in address.
        config = uvicorn.Config(guarded, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([self._socket])
