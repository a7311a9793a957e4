"""Running transformers' callbacks on our trainer."""
