"""Compressed convolution weights: float16, 1- to 8-bit codes with a scale for each group, and sparse forms."""

import math

import numpy as np

from graphferry.mnn_format.codec import Damaged
from graphferry.mnn_format.schema import Table

DENSE, SPARSE, HALF, BYTES, FLOATS = 1, 2, 3, 4, 8
_MOST_SPARSE = 2**28  # Elements. A sparse tensor's size isn't bounded by the size of its file.


def unpack(packed: Table) -> np.ndarray:
    """The weights, as flat float32."""
    alpha = (packed.alpha16 if packed.half_alpha else packed.alpha).astype(np.float32)
    if packed.index.size:
        return _scattered(packed.count, packed.index, alpha, np.zeros(1, np.float32))
    if packed.type in (HALF, FLOATS):
        return _Stream(packed.buffer).rest("<f2" if packed.type == HALF else "<f4").astype(np.float32, copy=False)
    codes = levels(packed)
    old = packed.type == BYTES and packed.lowest == 0 and abs(packed.factor) < 1e-6
    width = 2 if packed.asymmetric or old else 1
    if not alpha.size or alpha.size % width or codes.size % (alpha.size // width):
        raise Damaged("its scales don't fit its weights")
    groups = alpha.reshape(-1, width) * np.float32(1 if packed.has_int_scale or old else packed.factor)
    weights = codes.reshape(len(groups), -1) * groups[:, -1:]
    if width == 2:
        weights += groups[:, :1] - min(packed.lowest or -128, 0) * groups[:, 1:]
    return weights.ravel()


def levels(packed: Table) -> np.ndarray:
    """The weights before scaling, as flat int8."""
    stream = _Stream(packed.buffer)
    if packed.type == BYTES:
        return stream.rest("i1")
    if packed.type not in (DENSE, SPARSE):
        raise Damaged(f"its weights are compressed in an unknown way ({packed.type})")
    shape = stream.take("<u4" if packed.wide_shape else "<u2", stream.number("u1")).tolist()
    if packed.type == DENSE:
        return stream.coded(math.prod(shape))[0]
    count = stream.number("<u4")
    places = np.cumsum(stream.bits(count, stream.number("u1")), dtype=np.int64)
    values, width = stream.coded(count)
    alpha, absent = packed.alpha16 if packed.half_alpha else packed.alpha, np.zeros(1, np.int8)
    if shape and alpha.size == 2 * shape[0] > 0:  # Each row has its own code for 0.
        low, step = alpha.astype(np.float32).reshape(-1, 2).T
        steps = np.floor(0.5 - low / np.maximum(step, 1e-6)) * (step > 1e-6)
        absent = (steps.astype(np.int64) - 2 ** (width - 1)).astype(np.int8)
    return _scattered(math.prod(shape), places, values, absent)


def _scattered(size: int, places: np.ndarray, values: np.ndarray, absent: np.ndarray) -> np.ndarray:
    if size > _MOST_SPARSE or len(places) != len(values) or places.max(initial=0) >= size:
        raise Damaged("its sparse weights don't fit their shape")
    dense = np.repeat(absent, size // len(absent))
    dense[places] = values
    return dense


class _Stream:
    def __init__(self, data: np.ndarray) -> None:
        self.data = data

    def take(self, dtype: str, count: int) -> np.ndarray:
        size = count * np.dtype(dtype).itemsize
        if size > len(self.data):
            raise Damaged("its weights are cut off")
        taken, self.data = self.data[:size], self.data[size:]
        return taken.view(dtype)

    def number(self, dtype: str) -> int:
        return int(self.take(dtype, 1)[0])

    def rest(self, dtype: str) -> np.ndarray:
        return self.take(dtype, len(self.data) // np.dtype(dtype).itemsize)

    def bits(self, count: int, width: int) -> np.ndarray:
        """Numbers of `width` bits, highest bit first. Each `width` bytes hold eight of them."""
        if not 1 <= width <= 8:
            raise Damaged(f"its weights have codes of {width} bits")
        data = self.take("u1", -(-count * width // 8))
        if width == 8:
            return data
        rows = np.pad(data, (0, -len(data) % width)).reshape(-1, width)
        numbers = np.empty((len(rows), 8), np.uint8)
        for column in range(8):
            byte, used = divmod(column * width, 8)
            top = rows[:, byte] << used
            numbers[:, column] = (top | rows[:, byte + 1] >> 8 - used if used + width > 8 else top) >> 8 - width
        return numbers.ravel()[:count]

    def coded(self, count: int) -> tuple[np.ndarray, int]:
        """A table of values, then a code for each element. Also returns the codes' width."""
        table = np.sort(self.take("i1", self.number("u1") or 256))
        codes = self.bits(count, width := max((len(table) - 1).bit_length(), 1))
        if codes.max(initial=0) >= len(table):
            raise Damaged("a weight's code is not in its table")
        return np.frombuffer(codes.tobytes().translate(table.tobytes().ljust(256)), np.int8), width


def as_float16(weights: np.ndarray) -> Table:
    return Table("Packed", type=HALF, buffer=weights.astype("<f2").ravel().view(np.uint8))


def as_int8(rows: np.ndarray) -> Table:
    """Each row gets 256 even steps from its lowest weight to its highest."""
    low = rows.min(axis=1, keepdims=True)
    step = (rows.max(axis=1, keepdims=True) - low) / np.float32(255)
    codes = np.rint((rows - low) / np.where(step > 0, step, np.float32(1))).clip(0, 255).astype(np.uint8)
    header = b"\x02" + np.array(rows.shape, "<u4").tobytes() + b"\x00" + np.arange(-128, 128, dtype=np.int8).tobytes()
    buffer = np.concatenate([np.frombuffer(header, np.uint8), codes.ravel()])
    options = {"factor": 1, "bits": 8, "lowest": -128, "asymmetric": len(rows), "wide_shape": True}
    return Table("Packed", type=DENSE, buffer=buffer, alpha=np.hstack([low, step]), **options)
