"""What a policy may say, and how policy files are read, merged and checked."""
