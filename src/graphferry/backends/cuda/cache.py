"""Compiled kernels and tuning results on disk: private to the user, bounded in size, and safe to damage or delete."""

import contextlib
import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

MOST_BYTES = 1 << 30


def folder() -> Path:
    home = os.environ.get("GRAPHFERRY_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "graphferry"
    return Path(home).expanduser() / "kernels"


@cache
def _compiler() -> str:
    return f"{metadata.version('triton')} {(Path(__file__).parent / 'kernels' / 'library.py').read_text()}"


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join([_compiler(), *parts]).encode()).hexdigest()


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(name: str) -> bytes | None:
    try:
        with (folder() / name).open("rb") as file:
            seal, content = file.read(32), file.read()
            if os.fstat(file.fileno()).st_uid != os.getuid() or seal != _seal(name, content):
                return None
            os.utime(file.fileno())
    except OSError:
        return None
    return content


def write(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError):  # A cache that can't be written only costs time.
        folder().mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
            file.write(_seal(name, content) + content)
        os.replace(file.name, folder() / name)


@contextlib.contextmanager
def turn_on_gpu(ordinal: int) -> Iterator[None]:
    """Held while kernels are timed, which another process's timing would disturb."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder().mkdir(0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((folder().parent / f"gpu{ordinal}.lock").open("a")), fcntl.LOCK_EX)
        yield


def trim() -> None:
    """Drops the entries that were used longest ago."""
    with contextlib.suppress(OSError):
        total = 0
        for entry in sorted(os.scandir(folder()), key=lambda entry: -entry.stat().st_mtime):
            total += entry.stat().st_size
            if total > MOST_BYTES:
                os.unlink(entry)
