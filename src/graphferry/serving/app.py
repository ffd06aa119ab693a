"""The HTTP application: routes, limits, the token and metrics."""

import asyncio
import hmac
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from graphferry import __version__
from graphferry.engine import Engine
from graphferry.errors import Error, InputError
from graphferry.examples import Example, Ranges, check_example, run_on_generated
from graphferry.serving import protocol
from graphferry.serving.batching import Batcher
from graphferry.serving.independence import check_rows

Handler = Callable[[Request], Awaitable[Response]]

BODY_SECONDS = 60  # A client that stalls gives its place in the queue back.
_LOCAL_HOST = re.compile(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)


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
) -> Starlette:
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
            Route(f"{model}/infer", service.counted(service.guarded(service.infer)), methods=["POST"]),
            Route(f"{model}/ready", service.guarded(fixed({"name": settings.name, "ready": True}))),
            Route(model, service.guarded(fixed(service.metadata))),
        ]
    routes += [
        Route("/v2/health/live", fixed({"live": True})),
        Route("/v2/health/ready", fixed({"ready": True})),
        Route("/v2", service.guarded(fixed(server))),
        Route("/metrics", service.guarded(service.metrics)),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal, Exception: _refusal})


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": "the server failed; its log says why"}, 500)


class _Service:
    def __init__(self, engine: Engine, settings: Settings, shapes: Mapping[str, Ranges]) -> None:
        self._engine, self._settings, self._shapes = engine, settings, shapes
        self._outputs = [spec.name for spec in engine.outputs]
        self.metadata = {
            "name": settings.name,
            "versions": ["1"],
            "platform": f"graphferry_{engine.backend}",
            "inputs": protocol.metadata(engine.inputs),
            "outputs": protocol.metadata(engine.outputs),
        }
        self._accepted = 0

        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        accepted = prometheus.Gauge("graphferry_queue_requests", "Accepted and not yet answered", registry=registry)
        accepted.set_function(lambda: self._accepted)
        self._answers = prometheus.Counter("graphferry_requests", "Inference requests", ["code"], registry=registry)
        self._seconds = prometheus.Histogram(
            "graphferry_request_seconds",
            "Time to a result",
            buckets=[2**n / 4000 for n in range(17)],
            registry=registry,
        )
        batches = prometheus.Histogram(
            "graphferry_batch_requests", "Requests in a run", buckets=[2**n for n in range(9)], registry=registry
        )
        self._batcher = Batcher(engine.run, settings.max_batch, batches.observe)

    def guarded(self, handler: Handler) -> Handler:
        name, token, local = self._settings.name, self._settings.token, self._settings.local

        async def guard(request: Request) -> Response:
            if token is not None:
                scheme, _, given = request.headers.get("authorization", "").partition(" ")
                if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
                    raise HTTPException(401, "the bearer token is missing or wrong", {"WWW-Authenticate": "Bearer"})
            elif local and not _LOCAL_HOST.fullmatch(request.headers.get("host", "localhost")):
                # A web page reaches loopback by pointing a name of its own there.
                raise HTTPException(403, "without a token, the Host header must be localhost or an IP address")
            if (request.path_params.get("model", name), request.path_params.get("version", "1")) != (name, "1"):
                raise HTTPException(404, f"the only model here is {name!r}, version 1")
            return await handler(request)

        return guard

    def counted(self, handler: Handler) -> Handler:
        async def count(request: Request) -> Response:
            start, code = time.perf_counter(), 500
            try:
                response = await handler(request)
                code = response.status_code
                self._seconds.observe(time.perf_counter() - start)
                return response
            except HTTPException as error:
                code = error.status_code
                raise
            finally:
                self._answers.labels(code).inc()

        return count

    async def infer(self, request: Request) -> Response:
        # A request counts from before its body is read, which bounds the memory that bodies take.
        if self._accepted >= self._settings.max_queue:
            raise HTTPException(503, f"the queue is full, with {self._accepted} request(s)", {"Retry-After": "1"})
        self._accepted += 1
        try:
            asked = protocol.decode(await self._body(request), request.headers.get(protocol.JSON_LENGTH), self._outputs)
            outputs = await self._batcher.submit(check_example(self._engine.inputs, asked.inputs, self._shapes))
        except Error as error:
            raise HTTPException(400, str(error)) from error
        finally:
            self._accepted -= 1
        body, json_length = protocol.encode(self._settings.name, asked, outputs)
        if json_length is None:
            return Response(body, media_type="application/json")
        return Response(body, headers={protocol.JSON_LENGTH: str(json_length)}, media_type="application/octet-stream")

    async def _body(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "compressed requests are not supported")
        limit, chunks, size = self._settings.max_request_mb << 20, [], 0
        try:
            if (declared := int(request.headers.get("content-length", 0))) <= limit:
                async with asyncio.timeout(BODY_SECONDS):
                    async for chunk in request.stream():
                        chunks.append(chunk)
                        if (size := size + len(chunk)) > limit:
                            break
        except (TimeoutError, ClientDisconnect) as error:
            raise HTTPException(408, f"the body didn't arrive within {BODY_SECONDS} seconds") from error
        if max(declared, size) > limit:
            raise HTTPException(413, f"the request is over the limit of {limit >> 20} MiB (--max-request-mb)")
        return b"".join(chunks)

    async def metrics(self, _: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
