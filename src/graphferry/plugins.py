"""Imports the modules in which users define custom ops and converters."""

import functools
import importlib
import runpy
from collections.abc import Callable
from importlib import metadata
from typing import Any

from graphferry.errors import InputError

GROUP = "graphferry.plugins"


def load(name: str) -> None:
    """A module's name, or the path of a .py file."""
    _run(name, functools.partial(runpy.run_path if name.lower().endswith(".py") else importlib.import_module, name))


@functools.cache
def load_installed() -> None:
    for entry in metadata.entry_points(group=GROUP):
        _run(entry.value, entry.load)


def _run(name: str, start: Callable[[], Any]) -> None:
    try:
        start()
    except Exception as error:
        raise InputError(f"cannot load the plugin {name}: {type(error).__name__}: {error}") from error
