"""Ways to look at a server. Each returns what it saw, or why it could not look.

A probe is an action (`model/actions.py`) and its result (`model/observations.py`). It is scheduled
in `control/probing.py`, run by `daemon/driver.py`, and its result is stored by `detect/update.py`.
"Adding a probe" in docs/architecture.md goes through these steps.
"""
