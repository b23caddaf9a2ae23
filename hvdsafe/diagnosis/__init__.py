"""From the time and the ranks' states to a verdict. Nothing here does I/O or reads a clock."""
