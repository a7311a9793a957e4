"""How the parts of a `Mix` or a `Zip` are read as one."""
