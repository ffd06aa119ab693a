"""Turns the tensors of an ONNX file into arrays, mapping those in side files into memory."""

import math
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx_ir as ir

from graphferry.errors import ModelError
from graphferry.readers import foreign


class Weights:
    """Loads the tensors of the model at `path`, which is None for a model in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.files: dict[Path, np.ndarray] = {}

    def load(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """The same tensor, checked, in a form whose `numpy()` costs nothing."""
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        try:
            if min(tensor.shape.numpy(), default=0) < 0:
                raise ValueError("a dimension is negative")
            if isinstance(tensor, ir.ExternalTensor):
                return self._mapped(tensor)
            return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
        except (ValueError, TypeError, AssertionError) as error:
            raise ModelError(f"the data of tensor {tensor.name!r} doesn't fit its type and shape: {error}") from error

    def _mapped(self, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        path = self._locate(str(tensor.location))
        if path not in self.files:
            foreign.refuse(path, raw_weights=True)
            self.files[path] = np.memmap(path, mode="r") if path.stat().st_size else np.zeros(0, np.uint8)
        start, size = tensor.offset or 0, tensor.nbytes
        if start < 0 or tensor.length not in (None, 0, size):
            raise ModelError(f"tensor {tensor.name!r} has {size} bytes, but claims {tensor.length} at offset {start}")
        if start + size > len(self.files[path]):
            raise ModelError(f"{path} is cut off, or is another model's weights: {tensor.name!r} lies past its end")
        data = np.asarray(self.files[path][start : start + size])
        if tensor.dtype.bitwidth < 8:
            return ir.PackedTensor(data, tensor.dtype, shape=tensor.shape, name=tensor.name)
        return ir.Tensor(data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()), tensor.dtype, name=tensor.name)

    def _locate(self, location: str) -> Path:
        if self.path is None:
            raise ModelError(f"the model's weights are in a side file, {location!r}; load the model by its path")
        relative = PureWindowsPath(location)  # Splits at either kind of slash.
        path = self.path.parent.joinpath(*relative.parts)
        # In a Hugging Face cache, the model and its weights are both links into one folder of blobs.
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        if relative.anchor or ".." in relative.parts or not any(map(path.resolve().is_relative_to, folders)):
            raise ModelError(f"{self.path} names weights outside its own folder: {location!r}")
        if not path.is_file():
            raise ModelError(f"{self.path} keeps its weights in {location!r}, which is missing from its folder")
        return path


def densify(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = (ir.serde.deserialize_tensor(part).numpy() for part in (sparse.values, sparse.indices))
    dense = np.zeros(math.prod(sparse.dims), values.dtype)
    dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims))] = values
    return onnx.numpy_helper.from_array(dense.reshape(tuple(sparse.dims)), sparse.values.name)
