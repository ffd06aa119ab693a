"""The converters. Importing a module registers those in it."""

from graphferry.writers.mnn.ops import (
    control,
    convolution,
    indexing,
    movement,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    sequences,
)

__all__ = [
    "control",
    "convolution",
    "indexing",
    "movement",
    "pointwise",
    "pooling",
    "products",
    "recurrent",
    "reductions",
    "resizing",
    "sequences",
]
