"""Logged transitions: reading them, checking them once, and serving them in shards."""

from distampi.logs.log import Log, read_transitions
from distampi.logs.transitions import Transitions

__all__ = ["Log", "Transitions", "read_transitions"]
