"""The callback system. It works on any class and imports no torch."""
