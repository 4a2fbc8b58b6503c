"""Logging to TensorBoard."""
