"""Seeded families of problems, each with a reference that does not use the solver.

`FAMILIES[name](seed)` is an instance. The seed draws its constants, its noise and its discount.
"""

from families.control import Disasters, Fines, Landing, LinearQuadratic, Smooth
from families.economics import Fishery, Saving
from families.games import Duel
from families.navigation import Grazing, Maze, Pits, Puddles
from families.operations import LostSales, Perishables, Queues

DEVELOPMENT = {
    "pits": Pits,
    "puddles": Puddles,
    "maze": Maze,
    "grazing": Grazing,
    "lost-sales": LostSales,
    "perishables": Perishables,
    "queues": Queues,
    "saving": Saving,
    "fines": Fines,
    "disasters": Disasters,
    "linear": LinearQuadratic,
    "games": Duel,
    "smooth": Smooth,
}
#: The default was designed without running these.
HELD_OUT = {"fishery": Fishery, "landing": Landing}
FAMILIES = DEVELOPMENT | HELD_OUT
