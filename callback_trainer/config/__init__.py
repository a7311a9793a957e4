"""Settings, recipes and the registry of trainers. Imports no torch."""
