"""Run a server through the launcher, as a command of ours or in a container beside us."""
