"""`hvdsafe retry`: starts a failed job again."""
