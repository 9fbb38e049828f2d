"""The lifecycle of a target: observations in, actions out, with no I/O and no clock.

Start with `phases.py`, which shows the whole lifecycle, and then `machine.py`.
"""
