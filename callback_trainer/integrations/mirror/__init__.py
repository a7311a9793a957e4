"""A copy of the run in another store."""
