"""Runs a model on the CPU with OpenVINO."""
