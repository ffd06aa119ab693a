"""The HTTP application: routes, limits, the token and metrics."""

import asyncio
import hmac
import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from graphferry import __version__
from graphferry.engine import Engine
from graphferry.errors import Error, InputError
from graphferry.examples import Example, Ranges, check_example, run_on_generated
from graphferry.serving import protocol
from graphferry.serving.batching import Batcher
from graphferry.serving.independence import check_rows

Handler = Callable[[Request], Awaitable[Response]]

BODY_SECONDS = 60  # A client that stalls gives its place in the queue back.
_LOCAL_HOST = re.compile(rb"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    name: str
    max_batch: int = 1
    max_queue: int = 128
    max_request_mb: int = 64
    token: str | None = field(default=None, repr=False)
    local: bool = False  # whether only programs on this machine are meant to reach it

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise InputError(f"a model's name is made of letters, digits, '_', '.' and '-'; got {self.name!r}")
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise InputError("the token must be one or more ASCII characters, with no spaces")


def create_app(
    engine: Engine, settings: Settings, example: Example | None = None, shapes: Mapping[str, Ranges] | None = None
) -> ASGIApp:
    """An ASGI application, returned once the engine is warm. Requests outside `shapes` are refused."""
    service = _Service(engine, settings, shapes or {})
    if example is None:
        inputs, _ = run_on_generated(engine.run, engine.inputs, shapes or {})
    else:
        engine.run(inputs := check_example(engine.inputs, example, {}))
    if settings.max_batch > 1:
        check_rows(engine, inputs, settings.max_batch)

    def fixed(content: object) -> Handler:
        async def answer(_: Request) -> Response:
            return JSONResponse(content)

        return answer

    server = {"name": "graphferry", "version": __version__, "extensions": ["binary_tensor_data"]}
    routes = []
    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        routes += [
            Route(f"{model}/infer", service, methods=["POST"]),
            Route(f"{model}/ready", service.guarded(fixed({"name": settings.name, "ready": True}))),
            Route(model, service.guarded(fixed(service.metadata))),
        ]
    routes += [
        Route("/v2/health/live", fixed({"live": True})),
        Route("/v2/health/ready", fixed({"ready": True})),
        Route("/v2", service.guarded(fixed(server))),
        Route("/metrics", service.guarded(service.metrics)),
    ]
    routed = Starlette(routes=routes, exception_handlers={HTTPException: _refusal, Exception: _refusal})
    usual = f"/v2/models/{settings.name}/infer"

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Routing would be a fifth of the server's work on a small request.
        direct = scope.get("path") == usual and scope.get("method") == "POST"
        await (service if direct else routed)(scope, receive, send)

    return app


async def _refusal(_: object, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": "the server failed; its log says why"}, 500)


def _headers(scope: Scope) -> dict[bytes, bytes]:
    return dict(reversed(scope["headers"]))


class _Stalls:
    """Like `asyncio.timeout(BODY_SECONDS)`, but all tasks share one timer, as each costs a tenth of a small request."""

    def __init__(self) -> None:
        self._deadlines: dict[Any, float] = {}  # by task, the earliest first
        self._timed: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> None:
        task: Any = asyncio.current_task()
        self._deadlines[task] = time.monotonic() + BODY_SECONDS
        if self._timed is not task.get_loop():
            self._expire()

    def __exit__(self, *_: object) -> None:
        task: Any = asyncio.current_task()
        if self._deadlines.pop(task, None) is None and not task.uncancel():
            raise TimeoutError

    def _expire(self) -> None:
        self._timed = None
        for task, deadline in list(self._deadlines.items()):
            if (left := deadline - time.monotonic()) > 0:
                self._timed = asyncio.get_running_loop()
                self._timed.call_later(left, self._expire)
                return
            del self._deadlines[task]
            task.cancel()


class _Service:
    """Called as an ASGI application, it answers an inference request."""

    def __init__(self, engine: Engine, settings: Settings, shapes: Mapping[str, Ranges]) -> None:
        self._settings = settings
        self._decoder = protocol.Decoder(engine.inputs, [spec.name for spec in engine.outputs], shapes)
        self.metadata = {
            "name": settings.name,
            "versions": ["1"],
            "platform": f"graphferry_{engine.backend}",
            "inputs": protocol.metadata(engine.inputs),
            "outputs": protocol.metadata(engine.outputs),
        }
        self._accepted, self._stalls = 0, _Stalls()

        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        accepted = prometheus.Gauge("graphferry_queue_requests", "Accepted and not yet answered", registry=registry)
        accepted.set_function(lambda: self._accepted)
        answers = prometheus.Counter("graphferry_requests", "Inference requests", ["code"], registry=registry)
        self._answers = cache(answers.labels)
        self._seconds = prometheus.Histogram(
            "graphferry_request_seconds",
            "Time to a result",
            buckets=[2**n / 4000 for n in range(17)],
            registry=registry,
        )
        batches = prometheus.Histogram(
            "graphferry_batch_requests", "Requests in a run", buckets=[2**n for n in range(9)], registry=registry
        )
        self._batcher = Batcher(engine, settings.max_batch, batches.observe)

    def _admit(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        name, token, given = self._settings.name, self._settings.token, scope.get("path_params")
        if token is not None:
            scheme, _, shown = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(shown.strip(), token.encode()):
                raise HTTPException(401, "the bearer token is missing or wrong", {"WWW-Authenticate": "Bearer"})
        elif self._settings.local and not _LOCAL_HOST.fullmatch(headers.get(b"host", b"localhost")):
            # A web page reaches loopback by pointing a name of its own there.
            raise HTTPException(403, "without a token, the Host header must be localhost or an IP address")
        if given and (given.get("model", name), given.get("version", "1")) != (name, "1"):
            raise HTTPException(404, f"the only model here is {name!r}, version 1")

    def guarded(self, handler: Handler) -> Handler:
        async def guard(request: Request) -> Response:
            self._admit(request.scope, _headers(request.scope))
            return await handler(request)

        return guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, headers = time.perf_counter(), _headers(scope)
        try:
            self._admit(scope, headers)
            body, json_length = await self._infer(headers, receive)
        except Exception as error:
            refusal = await _refusal(scope, error)
            self._answers(refusal.status_code).inc()
            if not isinstance(error, HTTPException):
                logging.getLogger("graphferry").exception("an inference failed")
            await refusal(scope, receive, send)
            return
        self._seconds.observe(time.perf_counter() - start)
        self._answers(200).inc()
        kind = b"application/json" if json_length is None else b"application/octet-stream"
        fields = [(b"content-length", b"%d" % len(body)), (b"content-type", kind)]
        if json_length is not None:
            fields.append((protocol.JSON_LENGTH, b"%d" % json_length))
        await send({"type": "http.response.start", "status": 200, "headers": fields})
        await send({"type": "http.response.body", "body": body})

    async def _infer(self, headers: dict[bytes, bytes], receive: Receive) -> tuple[bytes, int | None]:
        # A request counts from before its body is read, which bounds the memory that bodies take.
        if self._accepted >= self._settings.max_queue:
            raise HTTPException(503, f"the queue is full, with {self._accepted} request(s)", {"Retry-After": "1"})
        self._accepted += 1
        try:
            body = await self._body(headers, receive)
            asked = self._decoder.decode(body, headers.get(protocol.JSON_LENGTH))
            outputs = await self._batcher.submit(asked.inputs)
        except Error as error:
            raise HTTPException(400, str(error)) from error
        finally:
            self._accepted -= 1
        return protocol.encode(self._settings.name, asked, outputs)

    async def _body(self, headers: dict[bytes, bytes], receive: Receive) -> bytes:
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise HTTPException(415, "compressed requests are not supported")
        limit, declared = self._settings.max_request_mb << 20, int(headers.get(b"content-length", 0))
        chunks, size, more = [], 0, True
        try:
            with self._stalls:
                while more and max(declared, size) <= limit:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise TimeoutError
                    chunks.append(message.get("body", b""))
                    size, more = size + len(chunks[-1]), message.get("more_body", False)
        except TimeoutError as error:
            raise HTTPException(408, f"the body didn't arrive within {BODY_SECONDS} seconds") from error
        if max(declared, size) > limit:
            raise HTTPException(413, f"the request is over the limit of {limit >> 20} MiB (--max-request-mb)")
        return b"".join(chunks)

    async def metrics(self, _: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
