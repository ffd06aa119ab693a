"""The converters. Importing a module registers its ops."""

from graphferry.readers.paddle.ops import (  # noqa: F401
    arithmetic,
    control,
    convolution,
    creation,
    indexing,
    layout,
    lists,
    normalization,
    pointwise,
    pooling,
    reductions,
    resizing,
    slicing,
)
