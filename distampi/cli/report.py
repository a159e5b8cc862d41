"""distampi report"""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folders: Annotated[
        list[str],
        typer.Argument(metavar="DIR...", help="The `out` of a study or a run, or several studies."),
    ],
    out: Annotated[str | None, typer.Option(help="Where to write. By default, into DIR.")] = None,
    target: Annotated[
        float | None, typer.Option(help="Give the steps needed for this sup error.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A single run's config file, to show its diagnosis too.")
    ] = None,
) -> None:
    """Write an HTML page on a study or a run, its figures as PDF and PNG, and its tables."""
    from distampi.config import Config
    from distampi.study import report as pages

    settings = Config.read(config) if config else None
    own = {"problem": settings.source(), "method": settings.method} if settings else {}
    print(pages.report(*folders, out=out, target=target, **own))
