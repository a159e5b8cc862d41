"""Ways to fit the next Q. Each reaches the samples only through `Samples.sum`."""

from typing import Annotated

from pydantic import Field

from distampi.evaluation.falkon import Falkon
from distampi.evaluation.fixed_point import BRM, LSTD
from distampi.evaluation.rollout import Rollout

__all__ = ["BRM", "LSTD", "Evaluation", "Falkon", "Rollout"]

Evaluation = Annotated[Rollout | LSTD | BRM | Falkon, Field(discriminator="kind")]
