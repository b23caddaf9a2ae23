"""The `hvdsafe` command."""
