"""The converters. Importing a module registers its ops."""

from graphferry.readers.paddle.ops import stage1

__all__ = ["stage1"]
