"""All that hvdsafe knows of launchers and schedulers, in a file for each."""
