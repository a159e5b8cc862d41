"""What an exported model takes and gives, and the policy between them."""

import itertools
import json
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from distampi.bellman.policy import Policy
from distampi.core.spaces import Array, Box
from distampi.data.scale import scale_of, unscaled
from distampi.exporting import functions
from distampi.exporting.graph import OPSET, Graph, Tensor
from distampi.rkhs.function import QFunction
from distampi.text import naming

if TYPE_CHECKING:
    from distampi.solutions.solution import Solution

#: By the axes of a continuous action: the points on each in a first scan, and in each zoom.
_SCAN, _ZOOM = {1: 97, 2: 25, 3: 11}, {1: 9, 2: 5, 3: 5}
_PRECISION = 1e-7
#: What to do in place of each of the user's functions.
_INSTEAD = {
    "features": "Its input `features` is your features(states).",
    "afterstate": "Its input `afterstate` is your afterstate(states, actions), one for each pair.",
    "action_bounds": "Its input `actions` holds shares of the way between your action_bounds.",
    "known_reward": "Its output `fitted` is Q less your known_reward.",
    "feasible": "Take the best action among those that your `feasible` allows.",
    "reference": "The policy also depends on your `reference`.",
    "backup": "Your backup turns `q` into a policy.",
    "game": "Its players' mixtures solve the matrix game in `q`, which ONNX cannot do.",
}


def shortfalls(solution: "Solution") -> list[str]:
    """A sentence for each thing that a model of it leaves to its caller."""
    needs = {*solution.needs, *["game"] * (solution.domain.actions.kind == "joint")}
    if "afterstate" in needs:
        needs.discard("action_bounds")
    words = [sentence for need, sentence in _INSTEAD.items() if need in needs]
    return words if _decides(solution) else ["The model has no output `action`.", *words]


def _decides(solution: "Solution") -> bool:
    return set(solution.needs) <= {"features", "kernel"} and solution.domain.actions.kind != "joint"


def model_of(solution: "Solution") -> ModelProto:
    q, needs, graph = unscaled(solution.policy.q), solution.needs, Graph()
    assert isinstance(q, QFunction)
    space, clocked = q.actions.space, bool(solution.domain.horizon and not solution.periods)
    points = next((name for name in ("afterstate", "features") if name in needs), "states")
    inputs = [_port(points, "n", q.features.box.dim - clocked)]
    if isinstance(space, Box) and not _decides(solution):
        inputs.append(_port("actions", "n", space.dim))
    if solution.domain.horizon:
        inputs.append(_port("t", kind=TensorProto.INT64))
    write = partial(_policy, points=points, clocked=clocked, decides=_decides(solution))
    found = _by_period(write, solution.periods or (solution.policy,), 0, graph)
    shape = () if isinstance(space, Box) or points == "afterstate" else space.shape
    outputs = [_port("fitted" if "known_reward" in needs else "q", "n", *shape)]
    graph.nodes.append(
        helper.make_node("Identity", [found["q"].reshape(0, *shape).name], [outputs[0].name])
    )
    if "action" in found:
        whole = _port("action", "n", kind=TensorProto.INT64)
        outputs.append(_port("action", "n", space.dim) if isinstance(space, Box) else whole)
        graph.nodes.append(helper.make_node("Identity", [found["action"].name], ["action"]))
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "policy", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="distampi",
        doc_string=" ".join(shortfalls(solution)),
    )
    about = {
        "states": naming.state_axes(solution.domain, solution.names),
        "actions": naming.choice_names(solution.domain.actions, solution.labels),
        "domain": solution.domain.model_dump(mode="json"),
        "backup": solution.describe()["backup"],
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
    return model


def _port(name: str, *shape: str | int, kind: int = TensorProto.DOUBLE) -> Any:
    return helper.make_tensor_value_info(name, kind, shape)


def _by_period(
    write: Callable[[Policy, Graph], dict[str, Tensor]],
    policies: tuple[Policy, ...],
    first: int,
    graph: Graph,
) -> dict[str, Tensor]:
    """A bisection on `t`, so that only one period's nodes are run."""
    if not (half := len(policies) // 2):
        return write(policies[0], graph)
    return graph.either(
        Tensor(graph, "t").to(float) < first + half,
        partial(_by_period, write, policies[:half], first),
        partial(_by_period, write, policies[half:], first + half),
    )


def _policy(
    policy: Policy, graph: Graph, *, points: str, clocked: bool, decides: bool
) -> dict[str, Tensor]:
    states, q = Tensor(graph, points), unscaled(policy.q)
    assert isinstance(q, QFunction)
    if clocked:
        states = states.beside(0 * states.column(0) + Tensor(graph, "t").to(float))
    if scale := scale_of(policy.q):
        states = functions.scaled(states, scale)
    rows, limits = functions.unlimited(q, states), functions.bounds(q, states)
    penalties = functions.penalties(policy.support, states) if policy.support else None
    if isinstance(space := q.actions.space, Box):
        values = partial(functions.at_actions, q, rows, limits)

        def scores(actions: Tensor) -> Tensor:
            allowed = (
                0 if penalties is None else penalties.picked(functions.classes(space, actions))
            )
            return values(actions) + allowed

        if not decides:
            return {"q": values(Tensor(graph, "actions").widened(1)) + q.offset}
        best = _maximiser(scores, space, 0 * states.column(0).widened(-1))
        return {"q": values(best) + q.offset, "action": best.sum(1)}
    rows = logits = rows if limits is None else rows.clip(*limits)
    if not decides:
        return {"q": rows + q.offset}
    if policy.earlier:
        logits = logits + functions.unlimited(unscaled(policy.earlier), states)
    if reference := policy.reference:
        with np.errstate(divide="ignore"):
            logits = logits + policy.temperature * np.log(reference)
    return {
        "q": rows + q.offset,
        "action": (logits if penalties is None else logits + penalties).argmax(),
    }


def _lattice(axes: list[Any]) -> Array:
    return np.array(list(itertools.product(*axes)), dtype=float)


def _maximiser(scores: Callable[[Tensor], Tensor], space: Box, zeros: Tensor) -> Tensor:
    """(n, 1, k): the best point of a scan, and then of ever finer ones around it."""
    dim, whole = space.quantity.dim, np.isin(np.arange(space.dim), space.whole)
    choices = [space.choices] * (space.dim - dim)
    ends = zip(space.quantity.low, space.quantity.high, strict=True)
    points = zeros + _lattice([*choices, *(np.linspace(*pair, _SCAN[dim]) for pair in ends)])
    moves = _lattice([*[[0]] * len(choices), *[np.linspace(-1, 1, _ZOOM[dim])] * dim])
    step, shrinks = space.width / (_SCAN[dim] - 1), (_ZOOM[dim] - 1) / 2
    for _ in range(math.ceil(-math.log(_PRECISION * (_SCAN[dim] - 1), shrinks)) + 1):
        if whole.any():
            points = whole * (points + 0.5).floor() + ~whole * points
        points = (
            space.low + space.width * functions.unit(points, space)
            if space.periodic
            else points.clip(space.low, space.high)
        )
        top = scores(points).argmax(keep=True).to(float).widened(-1) + np.zeros(space.dim)
        best = points.picked(top)
        points, step = best + moves * np.where(whole, np.maximum(step, 1), step), step / shrinks
    return best
