"""Benchmarks against peers. `python -m benchmarks.gpu --help` is the way in."""
