"""Sampling answers from a language model."""
