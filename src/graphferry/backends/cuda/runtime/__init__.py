"""Runs compiled plans. Nothing here imports Triton or ONNX, except the interpreter."""
