"""A guard for long steps in games, where freezing both players can cycle for ever."""

from dataclasses import dataclass


@dataclass
class Guard:
    """Admits a step with m > 1 only inside a radius that shrinks geometrically.

    After a refusal come some of Shapley's steps (m = 1), which always contract, and twice as many
    the next time. So either those go on for ever and converge, or the long steps are summable and
    end at a Q that is its own policy's value. Both are Q*.
    """

    radius: float | None = None
    owed: int = 0
    penalty: int = 2

    def admits(self, size: float, noise: float, gamma: float, steps: float) -> bool:
        """Judge a step of this sup norm, made with m = `steps`. Sampling explains `noise`."""
        if self.owed:
            self.owed -= 1
            return True
        if self.radius is None:
            self.radius = 2 * size
        elif size > self.radius + noise:
            self.owed, self.penalty = self.penalty, 2 * self.penalty
            return False
        self.radius *= max(gamma ** (steps / 2), min(gamma, 0.8))
        return True
