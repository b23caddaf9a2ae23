"""All that hvdsafe knows of frameworks and backends, in a folder for each. Nothing here imports one unasked."""
