"""Where a policy would go, by paths that are stitched together from logged rows.

A row is followed by one of those that start nearest to its next state and take the policy's action
(as in Fonteneau, Murphy, Wehenkel and Ernst 2013).
"""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from distampi.core.batch import Batch
from distampi.core.spaces import Array, Domain
from distampi.rkhs.actions import classes

#: Paths that are cut off with more than this weight count as if they had just this.
MOST_LEFT = 0.999


class Stitcher:
    def __init__(self, domain: Domain, rows: Batch, branches: int) -> None:
        """So many rows of an action stand for each step with it."""
        self._rows, self._branches, self._box = rows, branches, domain.states
        taken, unit = classes(domain.actions, rows.actions), domain.states.to_unit(rows.states)
        #: For each class of actions that was taken, its rows and a tree of their states.
        self._owners = {each: np.flatnonzero(taken == each) for each in np.unique(taken).tolist()}
        self._trees = {each: KDTree(unit[own]) for each, own in self._owners.items()}

    @property
    def taken(self) -> list[int]:
        return list(self._owners)

    def distances(self, states: Array, each: int) -> Array:
        """From these states to the nearest row of one class, in the unit cube."""
        if each not in self._trees:
            return np.full(len(states), np.inf)
        return self._trees[each].query(self._box.to_unit(states))[0]

    def followers(self, states: Array, chances: Array) -> sparse.csr_array:
        """(states, rows): the chance that each row stands for the next step.

        `chances` is the policy's, with a column for each class of actions.
        """
        found, unit = sparse.csr_array((len(states), self._rows.n)), self._box.to_unit(states)
        for each, own in self._owners.items():
            if len(asking := np.flatnonzero(chances[:, each])):
                ranks = np.arange(min(self._branches, len(own))) + 1
                near = own[self._trees[each].query(unit[asking], ranks)[1]].ravel()
                shares = (chances[asking, each] / len(ranks)).repeat(len(ranks))
                found += sparse.csr_array((shares, (asking.repeat(len(ranks)), near)), found.shape)
        return found

    def visits(self, starts: Array, first: Array, later: Array, steps: int) -> Array:
        """How often the paths take each row, discounted, and scaled up for those after `steps`.

        `first` and `later` are the policy's chances at the starts and at the rows' next states.
        """
        rows = self._rows
        onward = self.followers(rows.next_states, later * rows.discounts[:, None]).T
        share, total = self.followers(starts, first).mean(axis=0), np.zeros(rows.n)
        for _ in range(steps):
            total, share = total + share, onward @ share
            if share.sum() < 1e-6:
                break
        return total / (1 - min(share.sum(), MOST_LEFT))
