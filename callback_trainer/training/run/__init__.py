"""What surrounds one call of `train()`: the run folder's files, the console and signals."""
