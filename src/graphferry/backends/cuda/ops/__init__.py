"""How each op becomes lazy tensors and kernels. Importing the modules fills the registry."""

from graphferry.backends.cuda.ops import elementwise, indexing, movement, products, reductions, sampling, windows

__all__ = ["elementwise", "indexing", "movement", "products", "reductions", "sampling", "windows"]
