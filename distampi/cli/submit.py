"""distampi submit"""

import sys
from typing import Annotated

import typer

from distampi.cli.options import ConfigFile, Device, Wait, Workers


def submit(
    config: ConfigFile,
    address: Annotated[
        str,
        typer.Option(
            envvar="RAY_API_SERVER_ADDRESS",
            help="The cluster's dashboard, such as http://127.0.0.1:8265.",
        ),
    ],
    out: Annotated[
        str, typer.Option(help="A URI, or an absolute path on the head. A second call resumes.")
    ],
    workers: Workers = None,
    wait: Wait = None,
    device: Device = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the job's ID, and leave it running.")
    ] = False,
) -> None:
    """Run a config file as a job on a Ray cluster. Ctrl-C stops the job."""
    from distampi.config import Config, read_tables
    from distampi.rkhs import devices
    from distampi.runtime.ray import jobs

    tables = read_tables(config)
    if "study" not in tables:  # a misspelt setting should not cost a trip to the cluster
        Config.read(config).cluster_with(workers=workers, wait=wait)
    if device is not None:
        devices.named(device)
    jobs.check_out(out)
    dashboard = jobs.Dashboard(address)
    job = dashboard.submit(config, tables, out, workers=workers, wait=wait, device=device)
    print(f"submitted; to follow it: {dashboard.command('logs -f', job)}", file=sys.stderr)
    if detach:
        print(job)
        return
    try:
        raise typer.Exit(dashboard.follow(job, lambda text: print(text, end="", flush=True)))
    except KeyboardInterrupt:
        dashboard.stop(job)
        print("stopped the job; the same command resumes it", file=sys.stderr)
        raise
