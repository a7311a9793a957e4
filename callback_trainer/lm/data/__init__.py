"""From rows of examples to batches of tokens."""
