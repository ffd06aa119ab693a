"""Writing a file whole or not at all, and reading and writing named arrays."""

import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from graphferry.errors import InputError

StrPath = str | os.PathLike[str]


def check_target(path: Path, sources: Iterable[StrPath] = ()) -> None:
    """Refuses a path that can't take a new file, or that is one of `sources` under any name."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is a folder or a device, not a file")
    if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
        raise InputError(f"cannot write {path}: it is one of the source files; choose another name")


@contextmanager
def replacing(path: StrPath, sources: Iterable[StrPath] = ()) -> Iterator[Path]:
    """Yields a temporary path. What the block writes there, or beside it, is moved into place only on success."""
    path, sources = Path(path), list(sources)
    try:
        check_target(path, sources)
        with tempfile.TemporaryDirectory(prefix=".graphferry-", dir=path.parent) as folder:
            yield (main := Path(folder, path.name))
            sides = [file for file in Path(folder).iterdir() if file != main]
            for file in (*sides, main):
                check_target(path.with_name(file.name), sources)
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            if sides:
                path.unlink(missing_ok=True)  # After a crash, an old file must not be left with new side files.
            for file in (*sides, main):
                file.replace(path.with_name(file.name))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def check_new_folder(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"cannot write {path}: it exists; name a new folder")
    check_target(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `path` only on success."""
    try:
        check_new_folder(path)
        with tempfile.TemporaryDirectory(prefix=".graphferry-", dir=path.parent) as folder:
            (draft := Path(folder, "draft")).mkdir()
            yield draft
            draft.rename(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def read_arrays(path: StrPath) -> dict[str, np.ndarray]:
    """The arrays of an .npz file, in the file's order."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is cut off or is not an .npz file; make one with numpy.savez(path, x=x)") from error
    except ValueError as error:
        raise InputError(f"{path} holds something other than plain arrays: {error}") from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path} is a zip archive but not an .npz file; make one with numpy.savez(path, x=x)")
    return arrays


def write_arrays(path: StrPath, arrays: Mapping[str, np.ndarray], sources: Iterable[StrPath] = ()) -> None:
    """Writes an .npz file. Unlike numpy.savez it takes any name, such as 'file', and never pickles."""
    with replacing(path, sources) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise InputError(f"cannot write {path}: output {name!r} is a sequence or map, not an array")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                plain = array.astype(str) if array.dtype == object else array
                np.lib.format.write_array(member, plain, allow_pickle=False)
