"""The process beside each rank that owns every deadline. It never imports a framework or a backend."""
