"""Default settings on Gymnasium's classic control, scored in Gymnasium's own environments.

python benchmarks/gymnasium_returns.py [ENVIRONMENT ...] [SEEDS]
"""

import sys

from harness import table, timed

import distampi as da

ENVIRONMENTS = ("CartPole-v1", "MountainCar-v0", "Acrobot-v1", "Pendulum-v1")
N, SEEDS, EPISODES = 100_000, 3, 100

if __name__ == "__main__":
    row = table("environment", "seed", "mean return", "seconds", "simulator steps", "status")
    names = [word for word in sys.argv[1:] if not word.isdigit()]
    seeds = next((int(word) for word in sys.argv[1:] if word.isdigit()), SEEDS)
    for name in names or ENVIRONMENTS:
        problem = da.from_gymnasium(name)
        for seed in range(seeds):
            seconds, solution = timed(da.solve, problem, da.AMPI(n=N), seed=seed)
            mean = problem.returns(solution, episodes=EPISODES).mean()
            row(
                name, seed, f"{mean:.1f}", seconds, f"{solution.simulator_steps:,}", solution.status
            )
