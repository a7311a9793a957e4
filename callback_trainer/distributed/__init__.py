"""Who the processes are, how they agree, and how they share a model."""
