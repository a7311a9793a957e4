"""The `dpo` trainer: direct preference optimisation, from pairs of answers."""
