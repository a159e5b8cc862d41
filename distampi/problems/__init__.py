"""The problem protocol, and a catalogue of problems with known answers."""

from distampi.problems.growth import Growth
from distampi.problems.inventory import Inventory
from distampi.problems.manufactured import Manufactured
from distampi.problems.pursuit import Pursuit
from distampi.problems.replacement import Replacement

__all__ = ["Growth", "Inventory", "Manufactured", "Pursuit", "Replacement"]
