"""The `causal-lm` trainer: from a file of examples to a tuned Hugging Face model."""
