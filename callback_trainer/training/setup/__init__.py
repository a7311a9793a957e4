"""Building a trainer, checking its settings, and replacing its parts later."""
