"""The report: its data, its text, and the folder it is kept in."""
