"""Value iteration on every state of stock and queues, and the usual rules where those are many."""

import itertools

import numba
import numpy as np
from scipy import sparse, stats


def every_state(problem):
    shape = np.array(problem.domain.states.high, int) + 1
    return np.indices(shape).reshape(len(shape), -1).T.astype(float)


def _relative_iteration(backup, size, gamma=1.0, tolerance=1e-6):
    """The least cost of a step, and the best actions. `backup` gives (size, A)."""
    value = np.zeros(size)
    while True:
        q = backup(gamma * value)
        new = q.min(axis=1)
        change, value = new - value, (value + 9 * new) / 10 - new[0]  # damped against cycles
        if np.ptp(change) < tolerance:
            return change[0], q.argmin(axis=1)


def lost_sales_cost(problem, actions=None):
    """For a lead time of 2 or more."""
    stock, orders = np.arange(problem.capacity + 1), np.arange(problem.largest_order + 1)
    have, arrives, demand = np.meshgrid(stock, orders, np.arange(100), indexing="ij")
    chances, left = stats.poisson.pmf(demand, problem.demand), have - demand
    costs = np.sum(chances * np.maximum(left, -problem.penalty * left), axis=2).reshape(-1, 1)
    moves = np.zeros((len(costs), len(stock)))
    following = np.minimum(np.maximum(left, 0) + arrives, problem.capacity)
    np.add.at(moves, (have * len(orders) + arrives, following), chances)

    def backup(value):
        return (costs + moves @ value.reshape(len(stock), -1)).reshape(-1, len(orders))

    if actions is None:
        return _relative_iteration(backup, len(stock) * len(orders) ** (problem.lead_time - 1))[0]
    value = np.zeros(len(actions))  # from the empty state, whatever other states are stuck at
    for _ in range(400):
        before, value = value[0], backup(value)[np.arange(len(actions)), actions]
    return value[0] - before


def simulated_lost_sales(problem, order, paths=1000, steps=600):
    """The mean cost of `order(states)` after 100 periods, on fixed demands."""
    rng, total = np.random.default_rng(1), 0.0
    states = np.zeros((paths, problem.lead_time))
    for t in range(steps):
        left = states[:, 0] - rng.poisson(problem.demand, paths)
        total += (t >= 100) * np.maximum(left, -problem.penalty * left).mean()
        states = np.column_stack([states[:, 1:], order(states)])
        states[:, 0] = np.minimum(states[:, 0] + np.maximum(left, 0), problem.capacity)
    return total / (steps - 100)


def capped_base_stock(problem):
    """The best rule that orders up to a level, but never more than a cap."""

    def rule(level, cap):
        return lambda states: np.clip(level - states.sum(axis=1), 0, cap)

    mean, caps = problem.demand * (problem.lead_time + 1), int(problem.demand) + np.arange(-1, 3)
    pairs = itertools.product(range(int(0.7 * mean), int(1.35 * mean)), caps)
    return rule(*min(pairs, key=lambda p: simulated_lost_sales(problem, rule(*p), 200, 300)))


def _demands(problem):
    shape = problem.variation**-2
    return np.diff(stats.gamma.cdf(np.arange(60) - 0.5, shape, scale=problem.demand / shape))


def _sell(problem, stock, demand):
    """What is left by age, and the cost but for the order's."""
    left = np.empty_like(stock)
    for age in range(problem.life):
        left[:, age] = np.maximum(stock[:, age] - demand, 0)
        demand = demand - stock[:, age] + left[:, age]
    cost = problem.shortage * demand + problem.waste * left[:, 0]
    return left[:, 1:], cost + problem.holding * left[:, 1:].sum(axis=1)


def perishables_orders(problem):
    """The best rule, by value iteration with a sparse matrix over the stock alone."""
    size = problem.largest_order + 1
    stock = np.indices([size] * problem.life).reshape(problem.life, -1).T
    places, moves, costs = size ** np.arange(problem.life - 1)[::-1], 0, 0
    for demand, chance in enumerate(_demands(problem)):
        left, cost = _sell(problem, stock, demand)
        entries = np.full(len(stock), chance), (np.arange(len(stock)), left @ places)
        moves = moves + sparse.csr_array(entries, (len(stock), len(stock) // size))
        costs = costs + chance * cost

    def backup(value):
        later = costs[:, None] + moves @ value.reshape(moves.shape[1], -1)
        return later.reshape(-1, size) + problem.price * np.arange(size)

    dim = problem.life + problem.lead_time - 1
    best = _relative_iteration(backup, size**dim, problem.gamma, 1e-3)[1]
    return lambda states: best[states.astype(int) @ size ** np.arange(dim)[::-1]]


def perishables_return(problem, order, paths=2000):
    """Over 365 days after 100 of warm-up, on fixed demands."""
    rng, chances, total = np.random.default_rng(1), _demands(problem), 0.0
    states = np.zeros((paths, problem.life + problem.lead_time - 1))
    for t in range(-100, 365):
        orders, demand = order(states), rng.choice(len(chances), paths, p=chances / chances.sum())
        left, cost = _sell(problem, states[:, : problem.life], demand)
        total -= (t >= 0) * problem.gamma**t * np.mean(cost + problem.price * orders)
        states = np.column_stack([left, states[:, problem.life :], orders])
    return total


@numba.njit(cache=True)
def _queue_backup(value, arrivals, out):
    top = len(value) - 1
    for i, j, k in np.ndindex(value.shape):
        rest = arrivals * (value[min(i + 1, top), j, k] + value[i, j, min(k + 1, top)])
        rest += value[i, max(j - 1, 0), k]
        first = value[i - 1, j + 1, k] if i and j < top else value[i, j, k]
        third = value[i, j, max(k - 1, 0)]
        out[i, j, k, 0] = i + j + k + (rest + 2 * (first if i else third)) / (2 * arrivals + 3)
        out[i, j, k, 1] = i + j + k + (rest + 2 * (third if k else first)) / (2 * arrivals + 3)


def queue_jobs(problem, actions=None):
    """The least mean number of jobs, or that under these actions."""
    out = np.empty((problem.room + 1,) * 3 + (2,))

    def backup(value):
        _queue_backup(value.reshape(out.shape[:3]), problem.arrivals, out)
        return out.reshape(-1, 2)

    if actions is None:
        return _relative_iteration(backup, out.size // 2, tolerance=1e-3)[0]
    return _simulated_jobs(actions.reshape(out.shape[:3]), problem.arrivals, 10**9 // 2)


@numba.njit(cache=True)
def _simulated_jobs(actions, arrivals, steps):
    np.random.seed(1)  # noqa: NPY002
    i = j = k = total = 0
    for _ in range(steps):
        total += i + j + k
        u = np.random.random() * (2 * arrivals + 3) - 2 * arrivals  # noqa: NPY002
        if u < 0:
            i, k = (
                i + (u < -arrivals and i < len(actions) - 1),
                k + (u >= -arrivals and k < len(actions) - 1),
            )
        elif u < 1:
            j -= j > 0
        elif (actions[i, j, k] and k) or not i:
            k -= k > 0
        elif i and j < len(actions) - 1:
            i, j = i - 1, j + 1
    return total / steps


def hydro_cost(problem, hydro=None, nodes=2001):
    """On a lattice of levels: the least cost from the middle one, or that of `hydro(states)`."""
    levels, value, moves = np.linspace(*problem.levels, nodes), np.zeros(nodes), []
    for kind, (inflow, demand) in enumerate(problem.weather):
        water = levels[:, None] + inflow
        if hydro:
            used = hydro(np.column_stack([levels, np.full(nodes, kind)]))
        else:
            used = np.minimum(demand, water - levels[0]) * np.linspace(0, 1, 21)
        cost = demand - used + problem.spill * np.maximum(water - used - levels[-1], 0)
        moves.append((cost, water - used))
    for _ in range(int(np.log(1e-7) / np.log(problem.gamma))):
        later = [cost + problem.gamma * np.interp(left, levels, value) for cost, left in moves]
        value = np.mean([each.min(axis=1) for each in later], axis=0)
    return value[nodes // 2]
