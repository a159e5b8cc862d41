"""`solve`: the checks before a run, and its loop."""
