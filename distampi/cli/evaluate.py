"""distampi evaluate"""

from typing import Annotated

import typer

from distampi.cli.options import Address, ConfigFile, Device, Wait, Workers


def evaluate(
    config: ConfigFile,
    solution: Annotated[str, typer.Argument(help="A run's folder or URI, or a saved solution.")],
    samples: Annotated[int | None, typer.Option(help="Simulator steps to spend.")] = None,
    workers: Workers = None,
    address: Address = None,
    wait: Wait = None,
    device: Device = None,
) -> None:
    """Say how far a stored solution is from optimal or, by a log, what its policy is worth."""
    from distampi.assessment.value import evaluate_policy
    from distampi.cli import display
    from distampi.config import Config
    from distampi.logs import Transitions

    settings = Config.read(config)
    problem = settings.source()
    cluster = settings.cluster_with(workers=workers, address=address, wait=wait)
    stored = settings.load(solution, problem, settings.device_with(device))
    if isinstance(problem, Transitions):
        method = settings.method.replace(backup=None)
        worth = evaluate_policy(problem, stored, method, seed=settings.seed, cluster=cluster)
        display.show(display.policy_value(worth))
        return
    display.show(display.judged(problem, stored, samples, seed=settings.seed, cluster=cluster))
