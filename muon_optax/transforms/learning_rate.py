"""The last piece of `muon`: a learning rate for each kind of leaf."""

from typing import Any

import optax

from muon_optax.transforms.chain import ByPath, Piece, RoutedTree
from muon_optax.transforms.hyperball import hyperball_steps, start_hyperball
from muon_optax.transforms.schedules import ScheduleState, advance, as_schedule

_ROLES = ("hidden", "embedding", "head", "vector")


def learning_rate_piece(
    learning_rate: optax.ScalarOrSchedule,
    hyperball: bool,
    **others: optax.ScalarOrSchedule | None,
) -> Piece:
    """Multiplies each update by minus its rate, or takes a Hyperball step with it.

    A leaf takes the rate of its role, if `others` has one; or else, if it is auxiliary, that of
    `aux`; or else `learning_rate`.
    """
    main = as_schedule("learning_rate", learning_rate)
    schedules = {
        name: as_schedule(f"{name}_learning_rate", rate)
        for name, rate in others.items()
        if rate is not None
    }

    def init(tree: RoutedTree) -> Any:
        return start_hyperball(tree) if hyperball else ScheduleState.start()

    def update(updates: ByPath, state: Any, tree: RoutedTree) -> tuple[ByPath, Any]:
        now = {name: schedule(state.count) for name, schedule in schedules.items()}
        rate = main(state.count)
        for_muon = {role: now.get(role, rate) for role in _ROLES}
        for_adam = {role: now.get(role, now.get("aux", rate)) for role in _ROLES}
        steps: ByPath = {}
        if hyperball and tree.matrices:
            steps, state = hyperball_steps(updates, for_muon, state, tree)
        for path, route in tree.routes.items():
            if path not in steps:
                steps[path] = updates[path] * -(for_muon if route.matrix else for_adam)[route.role]
        return steps, state._replace(count=advance(state.count))

    return Piece(init, update)
