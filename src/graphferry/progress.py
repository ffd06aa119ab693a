"""Progress on stderr. The command line turns it on where that is a terminal; the library is silent."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

from graphferry.errors import printable

Item = TypeVar("Item")
_WIDTH = 20

shown = False


def say(text: str) -> None:
    if shown:
        print(printable(text), file=sys.stderr)


def bar(items: Sequence[Item], label: str) -> Iterator[Item]:
    """Yields the items, and draws how many are done."""
    try:
        for done, item in enumerate(items):
            if shown:
                filled = "#" * (_WIDTH * done // len(items))
                print(f"\r[{filled:{_WIDTH}}] {label}, {done + 1} of {len(items)}", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
