"""Runs requests in their order of arrival, joining those that wait into batches."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from graphferry.engine import Engine
from graphferry.errors import BackendError
from graphferry.examples import Arrays

Run = Callable[[Arrays], Arrays]
Shapes = tuple[tuple[int, ...], ...]

QUICK_SECONDS = 5e-4  # On a shorter run, handing it to another thread and back costs more than it frees.
_HEAD_START_SECONDS = 2e-4  # A busy event loop would keep the GIL from a run that has yet to reach its runtime.
_MOST_REMEMBERED = 4096


def _shapes(arrays: Arrays) -> Shapes:
    return tuple([array.shape for array in arrays.values()])


def _rows(shapes: Shapes) -> int:
    sizes = {shape[0] if shape else 0 for shape in shapes}
    return sizes.pop() if len(sizes) == 1 else 0


def rows(arrays: Arrays) -> int:
    """The size of the first axis, or 0 if the arrays don't share one."""
    return _rows(_shapes(arrays))


def _joined(requests: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([request[name] for request in requests]) for name in requests[0]}


def _split(outputs: Arrays, counts: Iterable[int]) -> list[Arrays]:
    edges = [0, *itertools.accumulate(counts)]
    if odd := [name for name, array in outputs.items() if array.shape[:1] != (edges[-1],)]:
        raise BackendError(f"output {odd[0]!r} has shape {list(outputs[odd[0]].shape)} for {edges[-1]} rows")
    return [{name: array[start:end] for name, array in outputs.items()} for start, end in itertools.pairwise(edges)]


def run_together(run: Run, requests: Sequence[Arrays]) -> list[Arrays]:
    """Each request's outputs, from one run."""
    return _split(run(_joined(requests)), map(rows, requests))


@lru_cache(256)
def _form(shapes: Shapes) -> tuple[int, Shapes]:
    """A request's rows, and the shapes of one row."""
    return _rows(shapes), tuple(shape[1:] for shape in shapes)


@dataclass(eq=False, slots=True)
class _Job:
    inputs: Arrays
    answer: asyncio.Future[Arrays]
    rows: int
    row_shapes: Shapes


class Batcher:
    """No request waits for company: a batch is what arrived while the engine was busy."""

    def __init__(self, engine: Engine, max_batch: int, observe: Callable[[int], None]) -> None:
        self._engine, self._max_batch, self._observe = engine, max_batch, observe
        self._waiting: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1, "engine")
        self._quick: set[Shapes] = set()  # the shapes whose last run was short enough for the event loop itself
        self._draining: asyncio.Task[None] | None = None

    def submit(self, inputs: Arrays) -> asyncio.Future[Arrays]:
        job = _Job(inputs, asyncio.Future(), *_form(_shapes(inputs)))
        self._waiting.append(job)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return job.answer

    async def _drain(self) -> None:
        while self._waiting:
            await self._read_arrivals()
            await self._answer(self._next_batch())

    async def _read_arrivals(self) -> None:
        """Lets the event loop take in what its sockets already hold. A request needs two turns to get here."""
        before = 0
        while before < len(self._waiting) < self._max_batch:
            before = len(self._waiting)
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    def _next_batch(self) -> list[_Job]:
        """The oldest request, and later ones that differ from it only in their number of rows."""
        batch = [first := self._waiting.popleft()]
        room = self._max_batch - (first.rows or self._max_batch)
        for job in self._waiting:
            if room <= 0:
                break
            if job.row_shapes == first.row_shapes and 0 < job.rows <= room:
                batch.append(job)
                room -= job.rows
        for job in batch[1:]:
            self._waiting.remove(job)
        return batch

    async def _answer(self, batch: list[_Job]) -> None:
        """After a failed batch each request runs alone, so that only the culprit fails."""
        try:
            if len(batch) == 1:
                results = [await self._run(batch[0].inputs)]
            else:
                outputs = await self._run(_joined([job.inputs for job in batch]))
                results = _split(outputs, [job.rows for job in batch])
        except Exception as error:
            for job in batch:
                if len(batch) > 1:
                    await self._answer([job])
                elif not job.answer.cancelled():
                    job.answer.set_exception(error)
            return
        self._observe(len(batch))
        for job, result in zip(batch, results, strict=True):
            if not job.answer.cancelled():
                job.answer.set_result(result)

    async def _run(self, inputs: Arrays) -> Arrays:
        if (outputs := await self._engine.run_in_turns(inputs, partial(asyncio.sleep, 0))) is not None:
            return outputs
        if (shapes := _shapes(inputs)) in self._quick:
            return self._timed(inputs, shapes)
        running = self._thread.submit(self._timed, inputs, shapes)
        wait([running], _HEAD_START_SECONDS)
        return await asyncio.wrap_future(running)

    def _timed(self, inputs: Arrays, shapes: Shapes) -> Arrays:
        self._quick.discard(shapes)
        start, outputs = time.perf_counter(), self._engine.run(inputs)
        if time.perf_counter() - start <= QUICK_SECONDS:
            if len(self._quick) >= _MOST_REMEMBERED:
                self._quick.clear()
            self._quick.add(shapes)
        return outputs
