"""The converters. Importing a module registers those in it."""

from graphferry.readers.mnn.ops import (
    control,
    detection,
    indexing,
    layout,
    norms,
    pointwise,
    pooling,
    products,
    regions,
    resizing,
)

__all__ = [
    "control",
    "detection",
    "indexing",
    "layout",
    "norms",
    "pointwise",
    "pooling",
    "products",
    "regions",
    "resizing",
]
