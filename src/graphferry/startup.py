"""Makes a command start sooner."""

import importlib
import sys
from types import ModuleType
from typing import Any

_TABLED = ("Max", "Min", "Mod", "floor", "sqrt")  # What onnx-ir names while it is imported, to call later.


class _Deferred(ModuleType):
    """Imports the module of its name once anything of that is used."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            if name in _TABLED:
                return lambda *arguments, **options: getattr(self, name)(*arguments, **options)
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def import_onnx_ir() -> None:
    """Without sympy, which is a third of a command's start, and serves only size arithmetic that `dims` does."""
    deferred = sys.modules.setdefault("sympy", _Deferred("sympy"))
    try:
        importlib.import_module("onnx_ir")
    finally:
        if isinstance(deferred, _Deferred) and sys.modules.get("sympy") is deferred:
            del sys.modules["sympy"]
