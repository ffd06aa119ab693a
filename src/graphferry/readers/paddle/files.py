"""Finds the files of a Paddle model, given one of them, their prefix or their folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from graphferry.errors import ModelError, printable

_GRAPH_SUFFIXES = (".json", ".pdmodel")
_WEIGHT_SUFFIXES = (".pdiparams", ".pdiparams.info")
_WEIGHT_NAMES = ("__params__", "params")
_PARTS = {
    ".pdiparams": "holds only weights, and no .json or .pdmodel graph of that name lies beside it",
    ".pdparams": "is a training checkpoint, which holds no graph; export an inference model with paddle.jit.save",
}
_PIR_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(base_code"\s*:|program"\s*:\s*\{\s*"regions")')
# Field 1 (a block) and its length, then the root block's index, 0, and its parent, -1.
_LEGACY_START = re.compile(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x08\x00\x10\xff{9}\x01")


@dataclass(frozen=True)
class PaddleFiles:
    """`weights` is the combined weights file. Without one, each weight has a file of its own beside `graph`."""

    graph: Path
    weights: Path | None
    is_pir: bool

    @property
    def paths(self) -> list[Path]:
        if self.weights or self.is_pir:
            return [self.graph, *filter(None, [self.weights])]
        from graphferry.readers.paddle.legacy import parse

        return [self.graph, *filter(None, map(self.split_weight, parse(self.graph).weights))]

    def split_weight(self, name: str) -> Path | None:
        # The name comes from the model, so it must not lead out of the model's folder.
        if Path(name).is_absolute() or ".." in Path(name).parts:
            return None
        path = self.graph.parent / name
        return path if path.is_file() else None


def locate(path: Path) -> PaddleFiles | None:
    """None if `path` isn't Paddle's. Files that are Paddle's by name alone are left for the parser to explain."""
    if path.is_dir():
        graph, others = _graph_in_folder(path), _listing(path)
    elif not path.is_file():
        graph, others = _graph_with_prefix(path), [other for other in _listing(path.parent) if other.stem == path.name]
    elif _is_graph(path):
        graph, others = path, []
    elif suffix := next((s for s in _WEIGHT_SUFFIXES if path.name.lower().endswith(s)), None):
        graph, others = _graph_with_prefix(path.with_name(path.name[: -len(suffix)] or "_")), [path]
    else:
        graph, others = _graph_in_folder(path.parent) if path.name.lower() in _WEIGHT_NAMES else None, [path]
    if graph is not None:
        return PaddleFiles(graph, _weights_of(graph), bool(_PIR_START.match(head(graph))) or _is_json(graph))
    if not any(other.suffix.lower() == ".onnx" for other in others):
        for other in others:
            if cause := _PARTS.get(other.suffix.lower()):
                raise ModelError(printable(f"{other} {cause}"))
    return None


def head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4096)
    except OSError as error:
        raise ModelError(printable(f"cannot read {path}: {error.strerror}")) from error


def damaged(path: Path, cause: str) -> ModelError:
    """An error that says what the file really is, where its first bytes tell, and `cause` otherwise."""
    start = head(path).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not path.stat().st_size:
        cause = "is empty; download it again"
    elif start.startswith(b"version https://git-lfs"):
        cause = "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    elif start.startswith((b"<!doctype", b"<html", b"<?xml")):
        cause = "is an HTML or XML page, not a model file; download the raw file"
    elif re.match(rb"\x80[\x02-\x05]", start):
        cause = "is a pickle, probably a training checkpoint; export an inference model with paddle.jit.save"
    return ModelError(printable(f"{path} {cause}"))


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not _LEGACY_START.match(head(path))


def _is_graph(path: Path) -> bool:
    if path.suffix.lower() == ".pdmodel" or path.name.lower() == "__model__":
        return True
    start = head(path)
    if _PIR_START.match(start) or _LEGACY_START.match(start):
        return True
    # A damaged graph is still known by the weights beside it, unless they belong to a .pdmodel.
    return (
        _is_json(path) and bool(_sibling(path, f"{path.stem}.pdiparams")) and not _sibling(path, f"{path.stem}.pdmodel")
    )


def _sibling(path: Path, name: str) -> Path | None:
    """The file of that name, in any letter case, beside `path`."""
    if (path.parent / name).is_file():
        return path.parent / name
    return next((other for other in _listing(path.parent) if other.name.lower() == name.lower()), None)


def _listing(folder: Path) -> list[Path]:
    """Its files, without the ._ ones that macOS leaves in archives."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in paths if not path.name.startswith("._") and path.is_file()]


def _graph_with_prefix(prefix: Path) -> Path | None:
    candidates = (_sibling(prefix, prefix.name + suffix) for suffix in _GRAPH_SUFFIXES)
    return next((path for path in candidates if path and _is_graph(path)), None)


def _graph_in_folder(folder: Path) -> Path | None:
    graphs = [
        path
        for path in _listing(folder)
        if (path.suffix.lower() in _GRAPH_SUFFIXES or path.name.lower() in ("__model__", "model")) and _is_graph(path)
    ]
    # X.json and X.pdmodel are one model in two formats.
    if len({path.stem for path in graphs}) > 1:
        names = ", ".join(path.name for path in graphs)
        raise ModelError(printable(f"{folder} holds several Paddle models ({names}); name one of them"))
    return graphs[0] if graphs else None


def _weights_of(graph: Path) -> Path | None:
    names = [f"{graph.stem}.pdiparams"]
    if graph.suffix.lower() not in _GRAPH_SUFFIXES:
        names += _WEIGHT_NAMES
    return next(filter(None, (_sibling(graph, name) for name in names)), None)
