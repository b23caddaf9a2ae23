"""MPI and mpi4py."""
