"""What a trainer does besides training: checking itself, finding a rate, listing its layers."""
