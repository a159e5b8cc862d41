"""Every combination of actions, backup and evaluation, against the table in the docs."""

import importlib.util
import itertools

import pytest

import distampi as da
from distampi.assessment import truth
from distampi.problems import Manufactured
from toys import ROOT, literal, solve

SPACES = {"Discrete": {}, "Joint": {"actions": 2, "opponent": 2}, "Box": {"controls": 1}}
#: Each backup, and the fixed point that it should reach.
BACKUPS = {
    "Greedy": (da.Greedy(), "greedy"),
    "Entropy": (da.Entropy(temperature=0.5), "entropy"),
    "KL": (da.KL(temperature=0.5), "kl"),
    "MirrorDescent": (da.MirrorDescent(temperature=0.05), "greedy"),
    "Minimax": (da.Minimax(), "greedy"),
}
EVALUATIONS = [da.Rollout(steps=1), da.Rollout(steps=3), da.LSTD(), da.BRM(), da.Falkon(steps=2)]


def documented():
    text = (ROOT / "docs" / "mathematics.md").read_text(encoding="utf-8")
    section = text.split("## Supported combinations")[1].split("\n## ")[0]
    header, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]]
        for line in section.splitlines()
        if line.startswith("|")
    )
    return {
        (space, backup.strip(" `"), evaluation): {"yes": True, "no": False}[cell]
        for space, backups, *cells in rows
        for backup in backups.split(",")
        for evaluation, cell in zip(header[2:], cells, strict=True)
    }


class Untouchable:
    def __init__(self, domain):
        self.domain = domain

    def step(self, states, actions, rng):
        raise AssertionError("a refusal must come before any simulation")


@pytest.mark.parametrize(
    ("scheme", "space", "backup", "evaluation"),
    [
        *itertools.product(["literal"], SPACES, BACKUPS, EVALUATIONS),
        *itertools.product(["default"], SPACES, BACKUPS, EVALUATIONS[1:4]),
    ],
    ids=str,
)
def test_it_reaches_the_exact_answer_or_refuses(scheme, space, backup, evaluation):
    chosen, fixed_point = BACKUPS[backup]
    n = 16_000 if space == "Joint" else 4000  # mixing makes a game's rollouts noisy
    method = literal(8, n=n, iterations=7, backup=chosen, evaluation=evaluation)
    if scheme == "default":
        method = da.AMPI(n=n // 2, backup=chosen, evaluation=evaluation)
    problem = Manufactured(dim=1, gamma=0.5, noise=0.05, spread=0.1, level=1, **SPACES[space])
    name = type(evaluation).__name__
    if not documented()[space, backup, name]:
        with pytest.raises(da.SettingsError, match=rf"^({backup}|{name}) .*\. .*([Uu]se|Give) "):
            solve(Untouchable(problem.domain), method)
        return
    if name == "Falkon" and not importlib.util.find_spec("falkon"):
        pytest.skip("falkon is not installed")
    problem = problem.replace(backup=fixed_point)
    error = truth.error(problem, solve(problem, method), n=1000)
    assert error.l2 < 0.04
    assert error.sup < 0.2
