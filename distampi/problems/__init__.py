"""The problem protocol, a catalogue of problems, and adapters for users' own."""

from distampi.problems.car_on_hill import CarOnHill
from distampi.problems.growth import Growth
from distampi.problems.gym import Gymnasium
from distampi.problems.inventory import Inventory
from distampi.problems.manufactured import Manufactured
from distampi.problems.pursuit import Pursuit
from distampi.problems.replacement import Replacement

__all__ = [
    "CarOnHill",
    "Growth",
    "Gymnasium",
    "Inventory",
    "Manufactured",
    "Pursuit",
    "Replacement",
]
