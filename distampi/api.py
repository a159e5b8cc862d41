"""The public names. `import distampi as da` gives each of them."""

from distampi import baselines, problems
from distampi.assessment.comparison import Comparison, compare
from distampi.assessment.games import exploitability
from distampi.assessment.simulation import simulate
from distampi.assessment.value import PolicyValue, evaluate_policy
from distampi.bellman.backups import KL, Backup, Entropy, Given, Greedy, Minimax, MirrorDescent
from distampi.core.errors import (
    AccuracyWarning,
    ClusterError,
    DistampiError,
    DivergenceError,
    LogError,
    ProblemError,
    SettingsError,
    StorageError,
    TooLargeError,
)
from distampi.core.spaces import Box, Discrete, Domain, Hybrid, Joint
from distampi.diagnostics import Diagnosis, diagnose
from distampi.evaluation import BRM, LSTD, Falkon, Rollout
from distampi.logs import Transitions, read_transitions
from distampi.logs.coverage import coverage
from distampi.method import AMPI, PaperRidge
from distampi.problems.checker import check
from distampi.problems.gym import from_gymnasium
from distampi.problems.protocol import Problem
from distampi.problems.stepwise import from_function
from distampi.rkhs.devices import GpuError
from distampi.rkhs.grid import Grid
from distampi.rkhs.kernels import Gaussian, Kernel, Matern
from distampi.rkhs.nystrom import Nystrom
from distampi.runtime.clusters import Local, Ray
from distampi.solutions.loading import load
from distampi.solutions.solution import Solution
from distampi.solver.ampi import solve
from distampi.study.complexity import steps_needed
from distampi.study.findings import study_figures, study_tables
from distampi.study.rates import fit_rates
from distampi.study.store import load_study
from distampi.study.sweep import sweep

__all__ = [
    "AMPI",
    "BRM",
    "KL",
    "LSTD",
    "AccuracyWarning",
    "Backup",
    "Box",
    "ClusterError",
    "Comparison",
    "Diagnosis",
    "Discrete",
    "DistampiError",
    "DivergenceError",
    "Domain",
    "Entropy",
    "Falkon",
    "Gaussian",
    "Given",
    "GpuError",
    "Greedy",
    "Grid",
    "Hybrid",
    "Joint",
    "Kernel",
    "Local",
    "LogError",
    "Matern",
    "Minimax",
    "MirrorDescent",
    "Nystrom",
    "PaperRidge",
    "PolicyValue",
    "Problem",
    "ProblemError",
    "Ray",
    "Rollout",
    "SettingsError",
    "Solution",
    "StorageError",
    "TooLargeError",
    "Transitions",
    "baselines",
    "check",
    "compare",
    "coverage",
    "diagnose",
    "evaluate_policy",
    "exploitability",
    "fit_rates",
    "from_function",
    "from_gymnasium",
    "load",
    "load_study",
    "problems",
    "read_transitions",
    "simulate",
    "solve",
    "steps_needed",
    "study_figures",
    "study_tables",
    "sweep",
]
