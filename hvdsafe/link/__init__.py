"""How monitors talk to each other, outside MPI."""
