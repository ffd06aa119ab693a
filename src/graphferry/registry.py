"""The one mechanism by which readers, writers and backends map an op's name to a short function."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Decline(Exception):
    """Raised by a registered function that can't handle a node exactly. The message says why."""


class Registry(dict[str, Callable[..., Any]]):
    """Op name -> function. Call it with one or more names to get a decorator that registers under them."""

    def __call__(self, *names: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.update(dict.fromkeys(names, function))
            return function

        return register

    def __missing__(self, name: str) -> Callable[..., Any]:
        raise Decline("this op is not supported")
