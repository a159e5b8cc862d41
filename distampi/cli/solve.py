"""distampi solve"""

from typing import Annotated

import typer

from distampi.cli.options import Address, ConfigFile, Device, Wait, Workers


def solve(
    config: ConfigFile,
    out: Annotated[
        str | None, typer.Option(help="A folder or URI for checkpoints. A second call resumes.")
    ] = None,
    workers: Workers = None,
    address: Address = None,
    wait: Wait = None,
    device: Device = None,
) -> None:
    """Solve the problem that a config file describes."""
    from distampi.cli import display
    from distampi.config import Config
    from distampi.logs import Transitions
    from distampi.runtime.starting import same_workers
    from distampi.solver import ampi

    settings = Config.read(config)
    problem = settings.source()
    cluster = settings.cluster_with(workers=workers, address=address, wait=wait)
    with same_workers():
        solution = ampi.solve(
            problem,
            settings.method,
            seed=settings.seed,
            cluster=cluster,
            out=out,
            device=settings.device_with(device),
            keep_rollouts=settings.keep_rollouts,
            same_problem=settings.same_problem,
            progress=True,
        )
        display.show(display.summary(problem, solution, cluster))
        print(f"\n{display.as_config(solution)}", flush=True)
        if isinstance(problem, Transitions):
            display.show(display.log_coverage(problem))
            return
        display.show(display.judged(problem, solution, seed=settings.seed, cluster=cluster))
