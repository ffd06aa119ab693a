"""Runs a side in a process of its own, so that a crash, a CUDA error or a hang costs one row."""

import gc
import multiprocessing
import os
import signal
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    precision: str

    def __str__(self) -> str:
        return f"{self.model}-{self.batch}-{self.precision}"


@dataclass(frozen=True)
class Settings:
    device: str
    work: Path
    peers: tuple[str, ...] = ("eager", "default")
    profiles: Path | None = None


def _serve(side: str, settings: Settings, pipe: Connection) -> None:
    os.setpgid(0, 0)  # Its compilers' own processes then end with it.
    import torch

    from benchmarks.sides import Ours, Peer

    torch.set_grad_enabled(False)
    torch.set_num_threads(min(4, torch.get_num_threads()))
    try:
        while True:
            prepared = {"ours": Ours, "peer": Peer}[side](pipe.recv(), settings)
            if settings.device == "cuda":
                torch.cuda.synchronize()
            pipe.send({})
            pipe.recv()
            row = prepared.measure()
            del prepared
            gc.collect()
            torch.cuda.empty_cache()
            pipe.send(row)
    except EOFError:
        return
    except Exception as error:
        traceback.print_exc()
        pipe.send({"fault": f"{type(error).__name__}: {error}"[:500]})


class Worker:
    """Prepares a case, measures it, and can then take another."""

    def __init__(self, side: str, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(side, settings, theirs))
        self.process.start()
        theirs.close()

    def prepare(self, case: Case) -> None:
        self.pipe.send(case)

    def measure(self, deadline: float) -> dict[str, Any]:
        with suppress(BrokenPipeError):
            self.pipe.send("measure")
        return self.wait(deadline)

    def wait(self, deadline: float) -> dict[str, Any]:
        try:
            return self.pipe.recv() if self.pipe.poll(max(0, deadline - time.time())) else {"fault": "out of time"}
        except (EOFError, ConnectionError):
            return {"fault": "its process died"}

    def stop(self) -> None:
        if not self.pipe.closed:
            self.pipe.close()
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()
