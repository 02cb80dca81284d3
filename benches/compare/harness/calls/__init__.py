"""Measures every kind of call beside MPI, from C and from Python."""
