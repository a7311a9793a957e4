"""Exports: a model's weights in the form that other programs load."""
