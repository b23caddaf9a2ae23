"""The small process that waits for the rank in the launcher's place, and passes the rank's stderr on."""
