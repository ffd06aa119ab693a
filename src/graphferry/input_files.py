"""A model's inputs from the files that a command names: .npz, .npy and images."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphferry import files
from graphferry.errors import InputError
from graphferry.examples import Arrays
from graphferry.signature import TensorSpec

_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
_LONGEST_SIDE = 2**14


@dataclass(frozen=True)
class ImageOptions:
    """As typed on the command line."""

    size: str | None = None
    mean: str | None = None
    std: str | None = None
    bgr: bool = False


def split(text: str) -> tuple[str | None, Path]:
    """'x=a.npy' -> ('x', a.npy). A file's own name may hold an equals sign."""
    name, equals, path = text.partition("=")
    return (name, Path(path)) if equals and not Path(text).exists() else (None, Path(text))


def read(texts: Sequence[str], specs: Callable[[], list[TensorSpec]], options: ImageOptions) -> Arrays | tuple | None:  # type: ignore[type-arg]
    """Arrays by name, or a tuple of the one array that was given without a name. `specs` is called only for images."""
    arrays: Arrays = {}
    images = 0
    for name, path in map(split, texts):
        kind = _kind(path)
        if kind == "npz" and name is not None:
            raise InputError(f"{path} names its own arrays; give it as --input {path}")
        if kind != "npz" and name is None and len(texts) > 1:
            raise InputError(f"with several inputs, say which one {path} is: --input NAME={path}")
        if kind == "npz":
            found = files.read_arrays(path)
        else:
            images += kind == "image"
            found = {name or "": _array(path) if kind == "npy" else _image(path, _spec(specs, name), options)}
        if twice := sorted(found.keys() & arrays.keys()):
            raise InputError(f"input {twice[0]!r} is given twice")
        arrays |= found
    if not images and options != ImageOptions():
        raise InputError("--size, --mean, --std and --bgr are for an image given with --input")
    return (arrays[""],) if "" in arrays else arrays if texts else None


def _kind(path: Path) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(6)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    return "npy" if head == b"\x93NUMPY" else "npz" if head[:2] == b"PK" or path.suffix.lower() == ".npz" else "image"


def _array(path: Path) -> np.ndarray:
    try:
        return np.array(np.load(path, mmap_mode="r", allow_pickle=False))  # Mapped, so a false size allocates nothing.
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is cut off, or holds something other than a plain array: {error}") from error


def _spec(specs: Callable[[], list[TensorSpec]], name: str | None) -> Callable[[], TensorSpec]:
    def find() -> TensorSpec:
        found = [spec for spec in specs() if name in (None, spec.name)]
        if len(found) != 1:
            raise InputError(f"give the image as --input NAME=FILE; the inputs are {[spec.name for spec in specs()]}")
        return found[0]

    return find


def _image(path: Path, find_spec: Callable[[], TensorSpec], options: ImageOptions) -> np.ndarray:
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF")) as file:
            picture = ImageOps.exif_transpose(file)
    except Image.UnidentifiedImageError:
        raise InputError(f"{path} is not an .npz file, an .npy file or an image") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error
    if picture.mode[0] in "IF":  # Pillow would clip these to 255.
        raise InputError(f"{path} has more than 8 bits a channel; give its values as an .npy file")

    spec = find_spec()
    dims = spec.shape or ("N", 3, "H", "W")
    last = len(dims) in (3, 4) and dims[-1] in _CHANNELS and dims[-3] not in _CHANNELS
    if len(dims) not in (3, 4) or (spec.dtype.kind != "f" and spec.dtype != np.uint8):
        raise InputError(f"input {spec.name!r} is {spec.dtype}{list(dims)}, which is not an image")
    depth, *plane = (dims[-1], *dims[-3:-1]) if last else dims[-3:]
    depth = depth if isinstance(depth, int) else 3
    if depth not in _CHANNELS:
        raise InputError(f"input {spec.name!r} has {depth} channels, but an image has 1, 3 or 4")
    own = [size if isinstance(size, int) else given for size, given in zip(plane, picture.size[::-1], strict=True)]
    height, width = _size(options.size) if options.size else own
    resized = picture.convert(_CHANNELS[depth]).resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(resized).reshape(height, width, depth)
    if options.bgr and depth > 1:
        pixels = pixels[..., [2, 1, 0, 3][:depth]]
    if spec.dtype != np.uint8:
        pixels = (pixels / 255 - _numbers("mean", options.mean, depth, 0)) / _numbers("std", options.std, depth, 1)
    elif options.mean or options.std:
        raise InputError(f"input {spec.name!r} takes raw uint8 pixels, so --mean and --std don't apply")
    pixels = pixels if last else pixels.transpose(2, 0, 1)
    batch = [dim if isinstance(dim, int) else 1 for dim in dims[:-3]]
    return np.broadcast_to(pixels, (*batch, *pixels.shape)).astype(spec.dtype, order="C")


def _size(text: str) -> list[int]:
    match = re.fullmatch("([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)
    sides = [int(match[1]), int(match[2] or match[1])] if match else [0]
    if not all(0 < side <= _LONGEST_SIDE for side in sides):
        raise InputError(f"--size takes HEIGHTxWIDTH, each from 1 to {_LONGEST_SIDE}, as in 224x224; got {text!r}")
    return sides


def _numbers(flag: str, text: str | None, depth: int, default: float) -> np.ndarray:
    try:
        numbers = np.array([default] if text is None else text.split(","), np.float64)
    except ValueError:
        numbers = np.zeros(0)
    if len(numbers) not in (1, depth) or not np.isfinite(numbers).all() or (default and not numbers.all()):
        raise InputError(f"--{flag} takes one number, or {depth} with commas between, as in 0.5,0.4,0.3; got {text!r}")
    return numbers
