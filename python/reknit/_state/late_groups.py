"""The parameter groups that a program adds to an optimizer within a loop, which a joiner's has not been given."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reknit._state.model import Model


def describe(optimizer: Any, model: "Model") -> list[list[str]]:
    """The names of the parameters in each group after the first."""
    names = dict(zip(map(id, model.parameters), model.parameter_names, strict=True))
    return [[names[id(one)] for one in group["params"]] for group in optimizer.param_groups[1:]]


def fit(optimizer: Any, later: list[list[str]], first_count: int, model: "Model") -> None:
    """Gives `optimizer` the job's groups. It had `first_count` of them when it came into the state.

    It loses those that it has been given since, if the job has gone back to a checkpoint from before.
    """
    del optimizer.param_groups[max(first_count, 1 + len(later)) :]
    parameters = dict(zip(model.parameter_names, model.parameters, strict=True))
    for names in later[len(optimizer.param_groups) - 1 :]:
        if not all(name in parameters for name in names):
            return
        own = [(name, parameters[name]) for name in names]
        is_named = "param_names" in optimizer.param_groups[0]
        optimizer.add_param_group({"params": own if is_named else [one for _, one in own]})
