"""The compiler's terms: integer expressions, scalar expressions, and tensors as functions of an index."""
