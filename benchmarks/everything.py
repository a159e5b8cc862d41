"""Each feature through each interface, beside its baseline, at one size and at ten times that.

    python benchmarks/everything.py [--quick] [SECTION ...]

It needs Linux, whose kernel can reset a process's peak memory. `--quick` takes a tenth of the
samples, to see that it all runs.
"""

import argparse
import tempfile
import time
import traceback
from pathlib import Path

from timings import cluster, commands, limits, predicting, solving, using

#: Ray comes last, so that nothing of it is left to share the cores.
SECTIONS = {
    "sizes": solving.sizes,
    "methods": solving.methods,
    "logs": using.logs,
    "results": using.results,
    "prediction": predicting.prediction,
    "commands": commands.commands,
    "limits": limits.limits,
    "ray": cluster.cluster,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--quick", action="store_true", help="take a tenth of the samples")
    given = parser.parse_args()
    if unknown := set(given.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}")
    failed = []
    for name, section in SECTIONS.items():
        if given.sections and name not in given.sections:
            continue
        print(f"\n## {name.capitalize()}\n\n{section.__doc__}", flush=True)
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            try:
                section(2_000 if given.quick else 20_000, Path(folder))
            except Exception:  # the other sections are still worth having
                traceback.print_exc()
                failed.append(name)
        print(f"\nThis section took {time.perf_counter() - started:.0f} s.", flush=True)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
