"""The toolkit for language tasks."""
