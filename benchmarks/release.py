"""The default's loss on each family, beside another release's in as much time.

python benchmarks/release.py FOLDER SEED [FAMILY ...]

FOLDER holds the other release's package. It gets n = 20,000, and this one the seconds that it took,
but at most 20.
"""

import json
import os
import subprocess
import sys
import warnings

from families import FAMILIES
from harness import table, timed
from suite import ONE, warm_up, yardstick

import distampi as da


def measured(family, seed, **settings):
    """The loss in percent, and the seconds."""
    stick = yardstick(family, seed)
    seconds, solution = timed(da.solve, stick.problem, da.AMPI(**settings), seed=seed, cluster=ONE)
    return 100 * stick.loss(stick.earned(solution)), seconds


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warm_up()
    folder, seed = sys.argv[1], int(sys.argv[2])
    families = sys.argv[3:] or list(FAMILIES)
    if folder == "-":
        sys.exit(print(json.dumps([measured(family, seed, n=20_000) for family in families])))
    command = [sys.executable, __file__, "-", str(seed), *families]
    theirs = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": folder}))
    row = table("family", "its loss, %", "its seconds", "our loss, %", "our seconds")
    for family, (loss, seconds) in zip(families, theirs, strict=True):
        row(family, loss, seconds, *measured(family, seed, seconds=min(seconds, 20)))
