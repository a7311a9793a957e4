"""Trainers that recipes can name."""
