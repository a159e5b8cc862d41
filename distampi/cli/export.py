"""distampi export"""

from typing import Annotated

import typer


def export(
    solution: Annotated[str, typer.Argument(help="A run's folder or URI, or a saved solution.")],
    file: Annotated[str, typer.Argument(help="The model to write, such as policy.onnx.")],
) -> None:
    """Write a stored solution's Q and policy as an ONNX model."""
    from distampi.loading import load

    load(solution).export(file)
    print(file)
