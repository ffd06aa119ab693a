"""The whole op table."""

from . import table_layers, table_math, table_movement

OPS = table_math.CASES + table_movement.CASES + table_layers.CASES
