"""Folders on disk: write, verify, retain, restore. Knows no trainer."""
