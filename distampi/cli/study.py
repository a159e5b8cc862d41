"""distampi study"""

import sys
from typing import Annotated, Any

import typer

from distampi.cli.options import Address, ConfigFile, Device, Wait, Workers


def study(
    config: ConfigFile,
    out: Annotated[
        str | None,
        typer.Option(help="A folder or URI for the results. A second call does what is missing."),
    ] = None,
    workers: Workers = None,
    address: Address = None,
    wait: Wait = None,
    device: Device = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Only time a few small runs, and print the study's cost."),
    ] = False,
) -> None:
    """Run the grid of settings and seeds in a config file's [study] table."""
    from distampi.data.folder import Folder
    from distampi.study import forecast, plan, summary, sweep
    from distampi.study.settings import StudyConfig

    settings = StudyConfig.read(config)
    cluster = settings.cluster_with(workers=workers, address=address, wait=wait)
    chosen = settings.device_with(device)
    runs = plan.plan(settings.problem, settings.method, settings.study, settings.seed)
    if dry_run:
        folder = None if out is None else Folder.at(out)
        done = sweep.finished(runs, settings.study, folder, settings.same_problem)
        print(forecast.forecast(runs, set(done), settings.study))
        return

    def progress(run: plan.Run, record: dict[str, Any], left: int) -> None:
        row, which = (
            record["row"],
            plan.describe({"baseline": run.point.baseline} | run.point.values | {"seed": run.seed}),
        )
        if "sup_error" in row:
            outcome = f"sup error {row['sup_error']:.3g} in {row['seconds']:.2f} s"
        else:
            outcome = f"{row['status']}: {row['reason']}"
        print(f"{which}: {outcome} ({left} to go)", file=sys.stderr, flush=True)

    results = sweep.carry_out(
        runs, settings.method, settings.study, cluster, out, progress, chosen, settings.same_problem
    )
    for sheet in summary.sheets(results).values():
        print(f"\n{sheet}")
    if "failed" in results.runs["status"].to_pylist():
        raise typer.Exit(1)  # so that a job shows as failed; the same command tries those again
