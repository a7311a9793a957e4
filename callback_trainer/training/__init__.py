"""The trainer. Its stages are in trainer.py; docs/architecture.md maps the rest."""
