"""Seeing inside a run: tensors, callbacks and curves. Knows no trainer class."""
