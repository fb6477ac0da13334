"""`fit` and `compare`. Their keyword arguments are declared in `config`."""
