"""`hvdsafe.rescue`: saves a healthy rank's work before the job ends."""
