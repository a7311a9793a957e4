"""The default weight of a batch: what the model's own loss is a mean over."""
