"""Generators that a problem draws from besides `rng`. Copies of them would repeat each other."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from distampi.problems.contents import Contents


class _Search(Contents):
    """It passes over tables and long lists, which are slow to read and hold no generators."""

    def _value(self, path: str | None, thing: Any, depth: int) -> Any:
        long = type(thing) in (list, tuple, set, dict) and len(thing) > 1000
        return (
            None
            if long or hasattr(type(thing), "__array__")
            else super()._value(path, thing, depth)
        )


def generators_of(problem: Any) -> list[Any]:
    """NumPy's and Python's global ones, as their modules, and all that the problem can reach."""
    found = _Search(problem=problem).generators
    return [np.random, random, *(g for g in found if not isinstance(g, random.SystemRandom))]


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def positions(generators: list[Any]) -> bytes:
    """They differ once any of the generators has been drawn from."""
    return b"".join(pickle.dumps(_state(generator)) for generator in generators)


@contextmanager
def seeded_by(rng: np.random.Generator, generators: list[Any]) -> Iterator[None]:
    """For a while, make the generators follow `rng`, whose own numbers stay as they are."""
    others = [generator for generator in generators if generator is not rng]
    before = list(map(_state, others))
    seeds = rng.spawn(1)[0].integers(2**32, size=(len(others), 4))
    for generator, seed in zip(others, seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif hasattr(generator, "getstate"):
            generator.seed(seed.tobytes())
        else:
            bits = getattr(np.random, _state(generator)["bit_generator"])
            generator.set_state(np.random.RandomState(bits(seed)).get_state(legacy=False))
    try:
        yield
    finally:
        for generator, state in zip(others, before, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(state)
