"""From a log as someone saved it to the lines that the program printed."""
