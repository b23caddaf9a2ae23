"""The flight record: shared memory that a rank writes and its monitor reads."""
