"""Runs requests in their order of arrival, joining those that wait into batches."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphferry.errors import BackendError
from graphferry.examples import Arrays

Run = Callable[[Arrays], Arrays]

QUICK_SECONDS = 5e-4  # On a shorter run, handing it to another thread and back costs more than it frees.
_HEAD_START_SECONDS = 2e-4  # A busy event loop would keep the GIL from a run that has yet to reach its runtime.
_MOST_REMEMBERED = 4096


def rows(arrays: Arrays) -> int:
    """The size of the first axis, or 0 if the arrays don't share one."""
    sizes = {len(array) if array.ndim else 0 for array in arrays.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def run_together(run: Run, requests: Sequence[Arrays]) -> list[Arrays]:
    """Each request's outputs, from one run."""
    outputs = run({name: np.concatenate([request[name] for request in requests]) for name in requests[0]})
    edges = [0, *itertools.accumulate(map(rows, requests))]
    if odd := [name for name, array in outputs.items() if array.shape[:1] != (edges[-1],)]:
        raise BackendError(f"output {odd[0]!r} has shape {list(outputs[odd[0]].shape)} for {edges[-1]} rows")
    return [{name: array[start:end] for name, array in outputs.items()} for start, end in itertools.pairwise(edges)]


@dataclass(eq=False)
class _Job:
    inputs: Arrays
    answer: asyncio.Future[Arrays]
    rows: int
    row_shapes: list[tuple[int, ...]]


class Batcher:
    """No request waits for company: a batch is what arrived while the engine was busy."""

    def __init__(self, run: Run, max_batch: int, observe: Callable[[int], None]) -> None:
        self._run, self._max_batch, self._observe = run, max_batch, observe
        self._waiting: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1, "engine")
        self._quick: set[object] = set()  # the shapes whose last run was short enough for the event loop itself
        self._draining: asyncio.Task[None] | None = None

    def submit(self, inputs: Arrays) -> asyncio.Future[Arrays]:
        row_shapes = [x.shape[1:] for x in inputs.values()]
        job = _Job(inputs, asyncio.get_running_loop().create_future(), rows(inputs), row_shapes)
        self._waiting.append(job)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return job.answer

    async def _drain(self) -> None:
        while self._waiting:
            batch = self._next_batch()
            requests = [job.inputs for job in batch]
            shapes = (sum(job.rows for job in batch), *(x.shape for x in requests[0].values()))
            if shapes in self._quick:
                results = self._timed(requests, shapes)
            else:
                running = self._thread.submit(self._timed, requests, shapes)
                wait([running], _HEAD_START_SECONDS)
                results = await asyncio.wrap_future(running)
            for job, result in zip(batch, results, strict=True):
                if not job.answer.cancelled():
                    (job.answer.set_exception if isinstance(result, Exception) else job.answer.set_result)(result)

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

    def _timed(self, requests: list[Arrays], shapes: object) -> list[Any]:
        start = time.perf_counter()
        results = self._results(requests)
        if time.perf_counter() - start > QUICK_SECONDS or isinstance(results[0], Exception):
            self._quick.discard(shapes)
        else:
            if len(self._quick) >= _MOST_REMEMBERED:
                self._quick.clear()
            self._quick.add(shapes)
        return results

    def _results(self, requests: list[Arrays]) -> list[Any]:
        """Outputs or an exception for each. After a failed batch each runs alone, so that only the culprit fails."""
        try:
            results = run_together(self._run, requests) if len(requests) > 1 else [self._run(requests[0])]
        except Exception as error:
            return [error] if len(requests) == 1 else [self._results([request])[0] for request in requests]
        self._observe(len(requests))
        return results
