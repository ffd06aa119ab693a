"""The Open Inference Protocol's messages, with its binary tensor extension."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, NotRequired

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict  # Pydantic takes the standard one only from Python 3.12.

from graphferry.errors import InputError
from graphferry.examples import Arrays, Ranges, check_example
from graphferry.signature import TensorSpec

JSON_LENGTH = b"inference-header-content-length"

_DATATYPES: dict[np.dtype[Any], str] = {
    np.dtype(bool): "BOOL",
    np.dtype(object): "BYTES",
    **{np.dtype(f"{kind}{bits}"): f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): f"FP{bits}" for bits in (16, 32, 64)},
}
_LITTLE_ENDIAN = {dtype: dtype.newbyteorder("<") for dtype in _DATATYPES}
_ELEMENTS: dict[str, TypeAdapter[Any]] = {
    kind: TypeAdapter(Annotated[list[element], Field(fail_fast=True)])  # type: ignore[arg-type,valid-type]
    for kind, element in {"b": bool, "i": int, "u": int, "f": float, "O": str}.items()
}
_Place = tuple[str, tuple[int, ...], np.dtype[Any], int]  # an input's name, shape, type and first byte
_Described = tuple[str, np.dtype[Any], tuple[int, ...], int | list[Any]]  # an output, with its bytes' count or its data
_Count = Annotated[int, Field(ge=0)]


# To ignore a tensor's parameter, such as `classification`, would answer another question than the one asked.
@with_config(ConfigDict(extra="forbid"))
class _InputParameters(TypedDict, total=False):
    binary_data_size: _Count
    content_type: str


@with_config(ConfigDict(extra="forbid"))
class _OutputParameters(TypedDict, total=False):
    binary_data: bool
    content_type: str


class _Parameters(TypedDict, total=False):
    binary_data_output: bool


class _Input(TypedDict):
    name: str
    datatype: str
    shape: Annotated[list[_Count], Field(max_length=64, fail_fast=True)]
    data: NotRequired[Any]
    parameters: NotRequired[_InputParameters | None]


class _Output(TypedDict):
    name: str
    parameters: NotRequired[_OutputParameters | None]


class _Header(TypedDict):
    inputs: Annotated[list[_Input], Field(fail_fast=True)]
    outputs: NotRequired[Annotated[list[_Output], Field(fail_fast=True)] | None]
    parameters: NotRequired[_Parameters | None]
    id: NotRequired[str | None]


_HEADER = TypeAdapter(_Header)
_MOST_REMEMBERED = 256


class Inference(NamedTuple):
    """A request. `outputs` has the names that are wanted, each with whether it goes back in binary."""

    inputs: Arrays
    outputs: dict[str, bool]
    id: str | None


def metadata(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
    if odd := [s.name for s in specs if s.dtype not in _DATATYPES or (s.dtype == object and s.shape is None)]:
        raise InputError(f"only tensors of {', '.join(_DATATYPES.values())} can be served, which excludes {odd}")
    shapes = [[-1] if s.shape is None else [d if isinstance(d, int) else -1 for d in s.shape] for s in specs]
    return [{"name": s.name, "datatype": _DATATYPES[s.dtype], "shape": d} for s, d in zip(specs, shapes, strict=True)]


class Decoder:
    """Reads requests, and checks them against a model."""

    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[str], shapes: Mapping[str, Ranges]) -> None:
        self._inputs, self._outputs, self._shapes = inputs, outputs, shapes
        # Before binary tensors, a client sends the same few headers again and again. Each is read and checked once.
        self._usual: dict[tuple[bytes, int], tuple[list[_Place], dict[str, bool], str | None]] = {}

    def decode(self, body: bytes, json_length: bytes | None) -> Inference:
        """`json_length` is the header that says where the JSON ends and binary tensors begin."""
        try:
            end = len(body) if json_length is None else int(json_length)
            if not 0 <= end <= len(body):
                raise ValueError(f"{JSON_LENGTH.decode()} is {end}, and the body has {len(body)} bytes")
            if end < 1024 and (usual := self._usual.get((body[:end], len(body)))):
                arrays = {name: np.ndarray(shape, dtype, body, start).copy() for name, shape, dtype, start in usual[0]}
                return Inference(arrays, usual[1], usual[2])
            header = _HEADER.validate_python(from_json(body[:end]), strict=True)
        except ValueError as error:
            raise InputError(f"the request can't be read: {_cause(error)}") from error
        given, wanted = _arrays(header, memoryview(body)[end:]), self._wanted(header)
        request = Inference(check_example(self._inputs, given, self._shapes), wanted, header.get("id"))
        if end < 1024 and all(map(_is_raw, header["inputs"])):
            if len(self._usual) >= _MOST_REMEMBERED:
                self._usual.clear()
            edges = itertools.accumulate((x.nbytes for x in given.values()), initial=end)
            starts = dict(zip(given, edges, strict=False))
            places = [(name, x.shape, x.dtype, starts[name]) for name, x in request.inputs.items()]
            self._usual[body[:end], len(body)] = places, wanted, request.id
        return request

    def _wanted(self, header: _Header) -> dict[str, bool]:
        binary, named = (header.get("parameters") or {}).get("binary_data_output", False), header.get("outputs") or ()
        wanted = {y["name"]: (y.get("parameters") or {}).get("binary_data", binary) for y in named}
        if unknown := [name for name in wanted if name not in self._outputs]:
            listing = ", ".join(map(repr, self._outputs))
            raise InputError(f"unknown output {unknown[0]!r}; the model's outputs are {listing}")
        return wanted or dict.fromkeys(self._outputs, binary)


def _is_raw(tensor: _Input) -> bool:
    """Whether its bytes are the array's as they stand."""
    dtype = _DTYPES[tensor["datatype"]]
    return tensor.get("data") is None and dtype.kind in "iuf" and dtype == _LITTLE_ENDIAN[dtype]


def _arrays(header: _Header, rest: memoryview) -> Arrays:
    inputs = {}
    for tensor in header["inputs"]:
        if (name := tensor["name"]) in inputs:
            raise InputError(f"input {name!r} is given twice")
        try:
            inputs[name], rest = _array(tensor, rest)
        except (ValueError, ArithmeticError) as error:
            raise InputError(f"input {name!r}: {_cause(error)}") from error
    if rest:
        raise InputError(f"the last {len(rest)} bytes of the body belong to no input")
    return inputs


def _cause(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    cause = "not supported" if first["type"] == "extra_forbidden" else first["msg"]
    return f"{cause}, at {'.'.join(map(str, first['loc'])) or 'the top'}"


_DTYPES = {name: dtype for dtype, name in _DATATYPES.items()}


def _array(tensor: _Input, rest: memoryview) -> tuple[np.ndarray, memoryview]:
    """The tensor, and the binary data after it."""
    if (dtype := _DTYPES.get(tensor["datatype"])) is None:
        raise ValueError(f"the datatype {tensor['datatype']!r} is none of {', '.join(_DTYPES)}")
    size, data = (tensor.get("parameters") or {}).get("binary_data_size"), tensor.get("data")
    if size is None and isinstance(data, list):
        flat = _from_json(data, dtype)
    elif size is None or data is not None:
        raise ValueError("it needs either a list as its data, or a binary_data_size")
    elif size > len(rest):
        raise ValueError(f"binary_data_size is {size}, and the body has {len(rest)} bytes left")
    else:
        flat, rest = _from_bytes(rest[:size], dtype), rest[size:]
    if flat.size != (count := math.prod(tensor["shape"])):
        raise ValueError(f"the shape {tensor['shape']} holds {count} elements, and the data has {flat.size}")
    return flat.reshape(tensor["shape"]), rest


def _from_json(data: list[Any], dtype: np.dtype[Any]) -> np.ndarray:
    if data and isinstance(data[0], list):
        data = np.array(data, object).ravel().tolist()
    with np.errstate(over="raise"):  # NumPy alone would also take 1.5 as 1, and "2" as 2.
        return np.array(_ELEMENTS[dtype.kind].validate_python(data, strict=True), dtype)


def _from_bytes(data: memoryview, dtype: np.dtype[Any]) -> np.ndarray:
    if dtype.kind != "O":  # The copy is aligned, and its booleans are 0 or 1.
        return np.frombuffer(data, np.uint8 if dtype.kind == "b" else _LITTLE_ENDIAN[dtype]).astype(dtype)
    strings = []
    while data:
        if (end := 4 + int.from_bytes(data[:4], "little")) > len(data):
            raise ValueError("a string runs past the end of the data")
        strings.append(str(data[4:end], "utf-8"))
        data = data[end:]
    return np.array(strings, object)


def encode(model: str, request: Inference, outputs: Arrays) -> tuple[bytes, int | None]:
    """The response's body, and the length of its JSON if binary tensors follow that."""
    tensors: list[Any] = []
    parts = []
    for name, binary in request.outputs.items():
        array = outputs[name]
        if binary:
            parts.append(_to_bytes(array))
        tensors.append((name, array.dtype, array.shape, len(parts[-1]) if binary else array.ravel().tolist()))
    repeats = request.id is None and len(parts) == len(tensors)
    header = (_usual_response if repeats else _response)(model, request.id, *tensors)
    return b"".join([header, *parts]), len(header) if parts else None


def _response(model: str, identity: str | None, *outputs: _Described) -> bytes:
    tensors = [
        {"name": name, "datatype": _DATATYPES[dtype], "shape": shape}
        | ({"data": content} if isinstance(content, list) else {"parameters": {"binary_data_size": content}})
        for name, dtype, shape, content in outputs
    ]
    named = {} if identity is None else {"id": identity}
    return to_json({"model_name": model, "model_version": "1", **named, "outputs": tensors})


_usual_response = lru_cache(_MOST_REMEMBERED)(_response)


def _to_bytes(array: np.ndarray) -> bytes:
    if array.dtype.kind != "O":
        return array.astype(_LITTLE_ENDIAN[array.dtype], copy=False).tobytes()
    return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, array.flat))
