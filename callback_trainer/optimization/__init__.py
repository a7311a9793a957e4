"""From losses to new weights: accumulation, optimizers, schedules, precision and clipping."""
