"""Quadrature for the put, and least squares Monte Carlo for the max-call."""

import numpy as np
from scipy.signal import fftconvolve


def _moments(option):
    """The discount of one date, and the mean and the deviation of its log return."""
    years = option.maturity / option.dates
    drift = (option.rate - option.dividend - option.volatility**2 / 2) * years
    return np.exp(-option.rate * years), drift, option.volatility * np.sqrt(years)


def put_value(put, exercises=None):
    """On a fine grid of log prices: the price, or the worth of `exercises(prices, t)`."""
    discount, drift, deviation = _moments(put)
    width = deviation / 40
    half = int(7 * np.sqrt(put.dates) * 40)
    prices = put.spot * np.exp(width * np.arange(-half, half + 1))
    weights = np.exp(-np.square((width * np.arange(-320, 321) + drift) / deviation) / 2)
    value = payoff = np.maximum(put.strike - prices, 0)
    for t in reversed(range(put.dates)):
        waiting = discount * fftconvolve(
            np.pad(value, 320, "edge"), weights / weights.sum(), "valid"
        )
        stops = exercises(prices[:, None], t) if exercises else payoff > waiting
        value = np.where(stops, payoff, waiting)
    return value[half]


def _paths(call, count, rng):
    """Each date's prices, in falling order."""
    _, drift, deviation = _moments(call)
    logs = np.full((count, call.assets), np.log(call.spot), np.float32)
    for _ in range(call.dates + 1):
        yield np.exp(-np.sort(-logs, axis=1)).astype(float)
        logs += np.float32(drift) + np.float32(deviation) * rng.standard_normal(logs.shape, "f")


def _terms(prices):
    """Powers of the dearest price, and products of the five dearest."""
    x = prices[:, :5] / 100
    rows, columns = np.triu_indices(x.shape[1])
    powers = x[:, :1] ** np.array([0, 3, 4, 5])
    return np.column_stack([powers, x, x[:, rows] * x[:, columns], x.prod(axis=1)])


def longstaff_schwartz(call, count=100_000):
    """Longstaff and Schwartz's (2001) rule, from regressions on the paths that are in the money."""
    paths, discount = list(_paths(call, count, np.random.default_rng(1))), _moments(call)[0]
    cash, fits = np.maximum(paths[-1][:, 0] - call.strike, 0), {}
    for t in range(call.dates - 1, 0, -1):
        cash *= discount
        payoff = paths[t][:, 0] - call.strike
        terms = _terms(paths[t][rows := np.flatnonzero(payoff > 0)])
        fits[t] = np.linalg.lstsq(terms.T @ terms, terms.T @ cash[rows], 1e-15)[0]
        stops = rows[payoff[rows] > terms @ fits[t]]
        cash[stops] = payoff[stops]

    def exercises(prices, t):
        payoff = prices[:, 0] - call.strike
        return (payoff > np.maximum(_terms(prices) @ fits[t], 0)) if t else payoff == np.inf

    return exercises


def max_call_payoffs(call, rules, count):
    """(rules, count): what each rule is paid on the same paths."""
    rng, discount, paid = np.random.default_rng(2), _moments(call)[0], []
    for _ in range(count // 50_000):
        cash, open_ = np.zeros((len(rules), 50_000)), np.ones((len(rules), 50_000), bool)
        for t, prices in enumerate(_paths(call, 50_000, rng)):
            for rule, own, waits in zip(rules, cash, open_, strict=True):
                rows = np.flatnonzero(waits)
                rows = rows if t == call.dates else rows[rule(prices[rows], t).astype(bool)]
                own[rows], waits[rows] = (
                    discount**t * np.maximum(prices[rows, 0] - call.strike, 0),
                    0,
                )
        paid.append(cash)
    return np.hstack(paid)
