"""The errors a user can cause."""

from collections.abc import Iterable


class Error(Exception):
    """Base class of every error a user can cause."""


class ModelError(Error):
    """A model or engine file is missing, damaged or of another kind."""


class InputError(Error):
    """An input or option doesn't fit the model."""


class BackendError(Error):
    """A backend is unavailable, or failed."""


class GpuMemoryError(BackendError):
    """The GPU has too little memory free."""


class UnsupportedError(Error):
    """Some nodes have no exact translation. `nodes` holds the name, op and reason of each."""

    def __init__(self, action: str, nodes: Iterable[tuple[str, str, str]]) -> None:
        self.nodes = list(nodes)
        lines = [printable(f"  {name} ({op}): {reason}") for name, op, reason in self.nodes]
        super().__init__("\n".join([f"cannot {action}; {len(lines)} unsupported node(s):", *lines]))


def printable(text: str) -> str:
    """Escapes control characters, so that text from a model can't steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
