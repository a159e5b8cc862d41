"""The problem protocol, a catalogue of problems, and adapters for users' own."""

from distampi.problems.capital import Capital
from distampi.problems.car_on_hill import CarOnHill
from distampi.problems.engines import BusEngines
from distampi.problems.growth import Growth
from distampi.problems.gym import Gymnasium
from distampi.problems.households import Retirement, Saving
from distampi.problems.hydro import HydroThermal
from distampi.problems.inventory import Inventory
from distampi.problems.manufactured import Manufactured
from distampi.problems.options import MaxCall, Put
from distampi.problems.pursuit import Pursuit
from distampi.problems.queues import CrissCross
from distampi.problems.replacement import Replacement
from distampi.problems.stock import LostSales, Perishables

__all__ = [
    "BusEngines",
    "Capital",
    "CarOnHill",
    "CrissCross",
    "Growth",
    "Gymnasium",
    "HydroThermal",
    "Inventory",
    "LostSales",
    "Manufactured",
    "MaxCall",
    "Perishables",
    "Pursuit",
    "Put",
    "Replacement",
    "Retirement",
    "Saving",
]
