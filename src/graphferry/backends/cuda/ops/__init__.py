"""How each op becomes lazy tensors and kernels. Importing the modules fills the registry."""

from graphferry.backends.cuda.ops import (  # noqa: F401
    custom,
    derived,
    elementwise,
    indexing,
    movement,
    products,
    recurrent,
    reductions,
    sampling,
    windows,
)
