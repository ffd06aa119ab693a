"""The converters. Importing a module registers its ops."""

from graphferry.readers.paddle.ops import (  # noqa: F401
    arithmetic,
    boxes,
    control,
    convolution,
    creation,
    indexing,
    layout,
    lists,
    normalization,
    pointwise,
    pooling,
    quantization,
    recurrent,
    reductions,
    resizing,
    sampling,
    slicing,
    spectral,
    suppression,
)
