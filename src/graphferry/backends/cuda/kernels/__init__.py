"""Kernel templates. Each has slots for its loads and stores, which fusion fills."""
