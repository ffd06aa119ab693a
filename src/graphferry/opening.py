"""Gets an engine from whatever the user names: a model, a saved engine or a live one."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import graphferry as gf


def is_engine_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".gfe"


def open_engine(
    source: Any,
    backend: str,
    precision: str,
    example: Any,
    shapes: Mapping[str, str] | None,
    device: int,
    threads: int | None,
) -> "AbstractContextManager[gf.Engine]":
    """A live engine stays open after the block. An engine keeps the backend and precision that it was built with."""
    if isinstance(source, gf.Engine):
        return nullcontext(source)
    if not is_engine_file(source):
        return gf.compile(source, backend, precision, example, shapes, device, threads)
    engine = gf.load_engine(source, device=device, threads=threads)
    if backend not in ("auto", engine.backend) or precision not in ("fp32", engine.precision) or shapes:
        with engine:
            raise gf.InputError(
                f"{source} was built for {engine.backend} in {engine.precision}; "
                "convert its model again to change the backend, precision or shapes"
            )
    return engine
