"""distampi export"""

from pathlib import Path
from typing import Annotated

import typer


def export(
    solution: Annotated[str, typer.Argument(help="A run's folder or URI, or a saved solution.")],
    file: Annotated[str, typer.Argument(help="The model to write, such as policy.onnx.")],
    config: Annotated[
        Path | None, typer.Option(help="The run's config file, if it has a kernel of your own.")
    ] = None,
) -> None:
    """Write a stored solution's Q and policy as an ONNX model."""
    from distampi.config import Config
    from distampi.solutions.loading import load

    load(solution, **Config.read(config).method.extensions() if config else {}).export(file)
    print(file)
