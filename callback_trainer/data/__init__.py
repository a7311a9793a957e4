"""Which examples each process gets, in which order and with which random numbers."""
