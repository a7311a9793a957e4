"""Reading rows from files, with the line that each came from."""
