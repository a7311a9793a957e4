"""The run folder, the console, signals and failures."""
