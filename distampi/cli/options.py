"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Workers = Annotated[int | None, typer.Option(help="Run on so many Ray workers.")]
Address = Annotated[str | None, typer.Option(help="Run on the Ray cluster at host:port.")]
Wait = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="How long Ray may take to find a worker.")
]
Device = Annotated[
    str | None, typer.Option(metavar="cpu|cuda", help="Where to compute the Nyström basis.")
]
