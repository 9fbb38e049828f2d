"""The lifecycle of one target: observations in, actions out. No I/O and no clock."""
