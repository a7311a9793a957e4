"""Other libraries' callbacks and trackers."""
