"""Define the keys of policy and config files, and read, merge and check those files."""
