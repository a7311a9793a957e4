"""The `callback-trainer` command. Each command imports what it needs, so `--help` is quick."""
