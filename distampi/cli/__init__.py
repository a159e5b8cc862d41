"""The command line. Each command imports the solver only when it runs, so `--help` is quick."""

import atexit
import gc
import logging
import signal
import sys
import warnings

import typer

from distampi.cli.evaluate import evaluate
from distampi.cli.export import export
from distampi.cli.report import report
from distampi.cli.solve import solve
from distampi.cli.study import study
from distampi.cli.submit import submit
from distampi.core.errors import DistampiError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(solve)
app.command()(evaluate)
app.command()(export)
app.command()(study)
app.command()(report)
app.command()(submit)


@app.callback()
def _about() -> None:
    """Solve Markov decision problems with continuous states."""


class _Stderr(logging.Handler):
    """Looks sys.stderr up each time, because a progress bar takes it over for a while."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


def _spare_the_collector() -> None:
    """Imports make most objects, and each full search of them for cycles is slow and finds none.

    Python would make a few such searches while it imports, and more at its exit.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 100)
    atexit.register(gc.freeze)


def main() -> None:
    _spare_the_collector()
    logger = logging.getLogger("distampi")
    logger.addHandler(_Stderr())
    logger.setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, and so stop the workers
    try:
        app(prog_name="distampi")
    except DistampiError as error:
        sys.exit(f"{type(error).__name__}: {error}")
