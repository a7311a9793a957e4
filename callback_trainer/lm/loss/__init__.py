"""Log-probabilities of tokens, without the work and the memory that cannot change them."""
