"""Decides whether a checkpoint's state may be loaded into an optimizer. `loader.py` loads it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_optim.backends.base import Variable, path_of
from keras_optim.rules.options import Correction, Option
from keras_optim.state import pairing
from keras_optim.state.adapters import is_adapter
from keras_optim.state.checkpoint import Checkpoint
from keras_optim.state.settings import Membership
from keras_optim.state.spec import WeightSpec

#: A checkpoint resumes even if these differ, because they don't change what the state means.
_MAY_DIFFER = ("fused", "state_dtype", "ns_dtype", "skip_nonfinite", "skip_spikes")


class Receiver(NamedTuple):
    """What `decide` needs to know about the optimizer that the state would be loaded into."""

    #: Its algorithm and options, in the same form as a checkpoint's header.
    description: dict[str, Any]
    options: Mapping[str, Option]
    former_defaults: Mapping[str, Any]
    #: Whether `from_config` created it, as `load_model` does.
    is_copy: bool
    #: Whether it has taken a step itself. Loading state does not count.
    has_stepped: bool
    #: Whether its step count is above zero, from training or from an earlier load.
    has_state: bool


class Refusal(NamedTuple):
    reason: str


class Resumption(NamedTuple):
    #: The rate and the options to take from the file.
    values: dict[str, Any]
    #: Whether the optimizer was created from the config in the same file, as by `load_model`.
    is_own: bool
    warning: str | None = None


def decide(header: dict[str, Any], version: int, receiver: Receiver) -> Refusal | Resumption:
    """Decide from the options alone whether the state resumes. `pair` checks the weights."""
    own = receiver.description
    former = {
        name: value
        for name, value in receiver.former_defaults.items()
        if version < 3
        and not receiver.has_stepped
        and (header["options"].get(name), own["options"][name])
        == (value, receiver.options[name].default)
    }
    if reason := _why_unusable(
        header, version, own | {"options": own["options"] | former}, receiver
    ):
        return Refusal(reason)
    values, current = numbers_of(header, own["constructed"]), numbers_of(own, own["constructed"])
    is_own = receiver.is_copy and not receiver.has_stepped and _same(values, current)
    is_own &= all(header.get(name, own[name]) == own[name] for name in ("schedule", "groups"))
    if not is_own and version > 1 and (difference := _difference(header, own)):
        if not receiver.has_stepped:
            return Refusal(difference)
        kept = f"The optimizer's state is loaded, but it keeps its own options: {difference}."
        return Resumption({}, False, kept)

    is_new = not (receiver.has_stepped or receiver.has_state)
    replaced = [
        f"{name}={current[name]!r} by {value!r}"
        for name, value in values.items()
        if not _same({name: value}, current)
        and not (name == "learning_rate" and None in (value, current[name]))
        # Warn only if loading undoes a value that the script assigned to a fresh optimizer.
        # Format 1 doesn't record the constructor's values, so there every difference counts.
        and (
            version == 1
            or (
                is_new
                and name != "rate_scale"
                and not _same({name: current[name]}, own["constructed"])
            )
        )
    ]
    why = "has format 1, which always resumes" if version == 1 else "resumes"
    warning = (
        f"This checkpoint {why}. It replaced the compiled {', '.join(replaced)}. To train with "
        "other values, assign them after loading."
    )
    # The header holds only a description of a schedule, so the optimizer keeps its own.
    numbers = {k: v for k, v in values.items() if not _is_schedule(v)}
    return Resumption(numbers | former, is_own, warning if replaced else None)


def numbers_of(description: dict[str, Any], names: Any) -> dict[str, Any]:
    """The learning rate, its scale and the named options: what a callback may have changed."""
    options = {
        name: description["options"][name] for name in names if name in description["options"]
    }
    return options | {name: description[name] for name in ("learning_rate", "rate_scale")}


def _is_schedule(value: Any) -> bool:
    return isinstance(value, dict)


def _why_unusable(
    header: dict[str, Any], version: int, own: dict[str, Any], receiver: Receiver
) -> str | None:
    """Why the saved state is unusable here, such as a different algorithm. None if it is usable."""
    if header["algorithm"] != own["algorithm"]:
        return f"it was saved by {header['algorithm']}, but this is {own['algorithm']}"
    for name, option in receiver.options.items():
        ours = own["options"][name]
        theirs = header["options"].get(name, ours if version == 1 else option.default)
        if isinstance(option, Correction) and version == 1:
            differs = theirs != ours
        else:
            differs = option.structure(theirs) != option.structure(ours)
        is_free = name in _MAY_DIFFER or (version == 1 and name == "initial_accumulator_value")
        if differs and not is_free and name in header["options"]:
            return _saved_with(name, theirs, ours)
    if receiver.has_stepped and "bias_correction" in (header["constructed"] or ()):
        theirs, ours = (each["constructed"]["bias_correction"] for each in (header, own))
        return None if theirs == ours else _saved_with("bias_correction", theirs, ours)
    return None


def _difference(header: dict[str, Any], own: dict[str, Any]) -> str | None:
    """How the two optimizers' constructor arguments, schedules or groups differ, or None."""

    def setup(description: dict[str, Any]) -> dict[str, Any]:
        values = {**description["constructed"], **description["arguments"]}
        values["learning_rate"] = description["schedule"] or values["learning_rate"]
        return values | {"groups": description["groups"]}

    theirs, ours = setup(header), setup(own)
    names = [k for k in ours if k not in _MAY_DIFFER and not _same({k: ours[k]}, theirs)]
    return "; ".join(_saved_with(name, theirs.get(name), ours[name]) for name in names) or None


class Pairs(NamedTuple):
    #: For each weight the index of its saved state, or None if it starts afresh.
    indices: list[int | None]
    #: Why the saved state of some weights does not fit them.
    misfits: list[str]
    #: All signs that this is not the run that was saved. They include the `misfits`.
    objections: list[str]


def pair(
    saved: Checkpoint,
    weights: Sequence[tuple[Variable, WeightSpec, Membership]],
    are_loaded: bool,
    has_stepped: bool,
    is_own: bool,
) -> Pairs:
    """Match each weight to its saved state, and list whatever does not match.

    `are_loaded` says that the model's weights have been loaded, so their values identify them.
    """
    indices = pairing.pair_up([each[0] for each in weights], saved.entries, are_loaded)
    is_strict = saved.version > 1 and not has_stepped
    misfits, objections = [], []
    for position, (weight, spec, membership) in enumerate(weights):
        if (index := indices[position]) is None:
            if not (is_adapter(path_of(weight)) and len(weights) == len(saved.entries)):
                objections.append(pairing.why_unpaired(weight, saved.entries))
        elif misfit := saved.misfit(index, spec):
            indices[position] = None
            misfits.append(misfit)
            objections.append(misfit)
        elif saved.membership(index) != membership and is_strict and not is_own:
            objections.append(f"'{path_of(weight)}' was in another group, or decayed differently")
    used = set(indices)
    objections += [
        f"it trained '{entry['path']}', which is not trained here"
        for index, entry in enumerate(saved.entries if is_strict else ())
        if entry["trainable"] and index not in used and not is_adapter(entry["path"])
    ]
    return Pairs(indices, misfits, objections)


def _same(values: dict[str, Any], others: dict[str, Any]) -> bool:
    """Whether `others` has all these values. None equals 0, since both mean no weight decay."""
    return all((value or None) == (others.get(name) or None) for name, value in values.items())


def _saved_with(name: str, theirs: Any, ours: Any) -> str:
    theirs, ours = (
        x["schedule"] if _is_schedule(x) and "schedule" in x else x for x in (theirs, ours)
    )
    return f"it was saved with {name}={theirs!r}, but here {name}={ours!r}"
