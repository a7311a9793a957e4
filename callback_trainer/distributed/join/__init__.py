"""Keeping ranks in the same passes, where a pass contains collectives."""
