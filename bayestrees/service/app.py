"""The ASGI application, its security middleware and error responses, and its server."""

import logging
import os
import queue
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bayestrees import __version__
from bayestrees.errors import InputError
from bayestrees.gate.gate import ReviewGate
from bayestrees.review.database import UnknownCaseError
from bayestrees.review.stores import open_database
from bayestrees.review.tables import StoreUnavailableError
from bayestrees.service import pages
from bayestrees.service.access import SESSION_COOKIE, Access
from bayestrees.service.api import create_api_router
from bayestrees.service.batching import PredictionBatcher
from bayestrees.service.metrics import LatencyMiddleware, ServiceMetrics
from bayestrees.service.rendering import render_page

MAX_BODY_BYTES = 4 * 1024**2
_BODY_TOO_LARGE = f"Expected a body of at most {MAX_BODY_BYTES >> 20} MiB. Send fewer rows at once."
_PUBLIC_PATHS = ("/health", "/sign-in")
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_logger = logging.getLogger(__name__)


def create_app(
    gate: ReviewGate,
    store: str | os.PathLike[str],
    id_column: str | None = None,
    access: Access | None = None,
    question: str = "",
) -> FastAPI:
    """Create the ASGI application that `bayestrees serve` runs.

    Parameters
    ----------
    gate : the gate to serve. Its model must be BART.
    store : the case store, as the path of a SQLite file or a PostgreSQL URL.
    id_column : the field that identifies each row. If set, every row must have it.
    access : access control. By default, only requests addressed to loopback are accepted.
    question : the prompt shown to reviewers.
    """
    access = access or Access()
    batcher = PredictionBatcher(gate, open_database(store), id_column)
    metrics = ServiceMetrics(batcher.store, batcher.gate_id)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        batcher.close()

    app = FastAPIOffline(
        title="bayestrees",
        version=__version__,
        description="A gate that predicts rows and routes the uncertain ones to review.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # the validator is an external site
        lifespan=lifespan,
    )
    app.include_router(create_api_router(batcher, metrics))
    app.include_router(pages.create_review_router(batcher, question))
    app.include_router(pages.create_monitor_router(batcher))
    app.include_router(pages.create_session_router(access))
    for error_type in (InputError, RequestValidationError, StoreUnavailableError, queue.Full):
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(SecurityMiddleware, access=access)
    app.add_middleware(LatencyMiddleware, metrics=metrics)
    return app


def create_listener(host: str, port: int) -> socket.socket:
    """A listening socket. With `port` 0, the operating system picks a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    # With Nagle's algorithm, a response body waits 40 ms for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(app: FastAPI) -> uvicorn.Server:
    """A server that logs only warnings and errors. Start it with `run(sockets=[listener])`."""
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False, ws="none"))


class SecurityMiddleware:
    """Rejects unknown hosts, cross-site posts, unauthenticated requests and oversized bodies."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        n_bytes = 0

        async def receive_with_limit() -> Message:  # a chunked body has no Content-Length
            nonlocal n_bytes
            message = await receive()
            n_bytes += len(message.get("body", b""))
            if n_bytes > MAX_BODY_BYTES:
                raise HTTPException(413, _BODY_TOO_LARGE)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        handler = self._build_rejection(Request(scope)) or self._app
        await handler(scope, receive_with_limit, send_with_headers)

    def _build_rejection(self, request: Request) -> Response | None:
        headers = request.headers
        if not self._access.is_allowed_host(headers.get("host", "")):
            return _build_error(400, "The Host header is not an allowed host. See --allow-host.")
        if request.method not in ("GET", "HEAD") and _is_cross_site(request):
            return _build_error(403, "Expected a same-origin request; got a cross-site one.")
        if not self._is_authorized(request):
            if "text/html" in headers.get("accept", ""):
                response = render_page("sign_in.html", 401, target=_get_return_path(request))
            else:
                response = _build_error(401, "Expected the header 'Authorization: Bearer TOKEN'.")
            response.headers["WWW-Authenticate"] = "Bearer"
            return response
        length = headers.get("content-length", "")
        if length.isdecimal() and int(length) > MAX_BODY_BYTES:
            return _build_error(413, _BODY_TOO_LARGE)
        return None

    def _is_authorized(self, request: Request) -> bool:
        if not self._access.token or request.scope["path"] in _PUBLIC_PATHS:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self._access.is_valid_token(token)
        return self._access.is_valid_session(request.cookies.get(SESSION_COOKIE, ""))


def _is_cross_site(request: Request) -> bool:
    """Browsers send Sec-Fetch-Site or Origin. Other clients send neither, and have no cookies."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    origin, host = headers.get("origin"), headers.get("host", "")
    return origin is not None and origin.lower().partition("://")[2] != host.lower()


def _get_return_path(request: Request) -> str:
    if request.method != "GET":
        return "/"
    return f"{request.scope['path']}?{request.scope['query_string'].decode('latin-1')}".rstrip("?")


def _build_error(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)


async def _handle_error(_: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        location = ".".join(map(ascii, first_error["loc"][1:2])) or "The body"
        return _build_error(422, f"{location}: {first_error['msg']}.")
    if isinstance(error, InputError):
        return _build_error(404 if isinstance(error, UnknownCaseError) else 422, str(error))
    if isinstance(error, StoreUnavailableError):
        _logger.error("%s", error)
    detail = "The service is overloaded or its store is unavailable. Retry."
    return JSONResponse({"detail": detail}, 503, {"Retry-After": "1"})
