"""Print the lowest version of each dependency that pyproject.toml allows, as pip takes them."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
for line in [*project["dependencies"], *extras["gymnasium"], *extras["minari"]]:
    requirement = Requirement(line)
    (floor,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    print(f"{requirement.name}=={floor}")
