"""Read a saved log file and recover the lines that the program printed."""
