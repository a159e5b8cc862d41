"""Fitted Q iteration on a log with two averagers. Each returns a policy, a function of states."""

import numpy as np
from scipy import sparse

from families.lattice import interpolation

#: The rows of each action for a node of the local averager's lattice.
_ROWS_EACH = 8


def _iterate(rewards, discounts, smoothers, readers, q, count):
    """Action a's table is `smoothers[a]` times the targets, and `readers[a]` reads it."""
    for _ in range(count):
        targets = rewards + discounts * q.max(axis=0)
        tables = [smoother @ targets for smoother in smoothers]
        before, q = q, np.stack([r @ table for r, table in zip(readers, tables, strict=True)])
        if np.abs(q - before).max() < 1e-5 * np.median(np.abs(q)):
            break
    return q, tables


def _means(weights, own):
    """From (rows, nodes) weights, the map from targets to each node's mean over these rows."""
    weights = (sparse.diags_array(1.0 * own) @ weights).T
    return (sparse.diags_array(1 / np.maximum(weights.sum(axis=1), 1e-12)) @ weights).tocsr()


def local_averager(domain, states, actions, following, rewards, ended):
    """Multilinear weights on a lattice (Gordon 1995; Ormoneit and Sen 2002)."""
    box, count = domain.states, domain.actions.n
    shape = [max(3, round((len(states) / count / _ROWS_EACH) ** (1 / box.dim)))] * box.dim
    here, there = (interpolation(box, shape, at) for at in (states, following))
    smoothers = [_means(here, actions == a) for a in range(count)]
    sweeps, q = round(5 / (1 - domain.gamma)), np.zeros((count, len(states)))
    tables = _iterate(rewards, domain.gamma * ~ended, smoothers, [there] * count, q, sweeps)[1]
    return lambda at: (interpolation(box, shape, at) @ np.transpose(tables)).argmax(axis=1)


def extra_trees(domain, states, actions, following, rewards, ended):
    """Ernst, Geurts and Wehenkel (2005). The trees are grown anew after 1, 2, 4, … iterations.

    In between their shapes are frozen, as those authors suggest, so long horizons are within reach.
    """
    from sklearn.ensemble import ExtraTreesRegressor

    def leaves(forest, at):
        trees, at = [tree.tree_ for tree in forest], at.astype(np.float32)
        first = np.cumsum([0] + [tree.node_count for tree in trees])
        columns = (np.column_stack([tree.apply(at) for tree in trees]) + first[:-1]).ravel()
        rows = np.arange(len(at) + 1) * len(trees)
        weights = np.full(len(columns), 1 / len(trees))
        return sparse.csr_array((weights, columns, rows), (len(at), first[-1]))

    owners, discounts = [actions == a for a in range(domain.actions.n)], domain.gamma * ~ended
    q = np.zeros((len(owners), len(states)))
    for doubling in range(min(int(np.log2(5 / (1 - domain.gamma))) + 1, 10)):
        targets = rewards + discounts * q.max(axis=0)
        forest = ExtraTreesRegressor(20, min_samples_split=5, min_samples_leaf=2, random_state=0)
        forests = [list(forest.fit(states[own], targets[own])) for own in owners]
        smoothers = [_means(leaves(f, states), own) for f, own in zip(forests, owners, strict=True)]
        readers = [leaves(forest, following) for forest in forests]
        q, tables = _iterate(rewards, discounts, smoothers, readers, q, 2**doubling)
    pairs = list(zip(forests, tables, strict=True))
    return lambda at: np.argmax([leaves(forest, at) @ table for forest, table in pairs], axis=0)
