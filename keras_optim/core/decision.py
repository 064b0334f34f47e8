"""Decides what loading does with saved state. These functions change nothing."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_optim.backends.base import Variable, path_of
from keras_optim.rules.options import Correction, Option
from keras_optim.state import pairing
from keras_optim.state.adapters import is_adapter
from keras_optim.state.checkpoint import Checkpoint
from keras_optim.state.settings import Membership
from keras_optim.state.spec import WeightSpec

#: These change how a step is computed or how the state is stored, not what it means.
_FREE_OPTIONS = ("fused", "state_dtype", "ns_dtype", "skip_nonfinite", "skip_spikes")


class Receiver(NamedTuple):
    """The optimizer that is to take the state."""

    #: In the form of a checkpoint's header.
    description: dict[str, Any]
    options: Mapping[str, Option]
    former_defaults: Mapping[str, Any]
    #: Whether it was made from a config.
    is_copy: bool
    #: Whether it has taken a step itself. Loading state does not count.
    has_stepped: bool
    has_state: bool


class Refusal(NamedTuple):
    reason: str


class Resumption(NamedTuple):
    #: The rate and the options to take from the file.
    values: dict[str, Any]
    #: Whether the optimizer was made from the same file's config.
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
    if reason := _misfit(header, version, own | {"options": own["options"] | former}, receiver):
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
        # What the script changed after constructing the optimizer, and before any step or load.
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
    # A header only describes a schedule. The optimizer has the schedule itself.
    numbers = {k: v for k, v in values.items() if not _is_schedule(v)}
    return Resumption(numbers | former, is_own, warning if replaced else None)


def numbers_of(description: dict[str, Any], names: Any) -> dict[str, Any]:
    """The values that a callback may have changed."""
    options = {
        name: description["options"][name] for name in names if name in description["options"]
    }
    return options | {name: description[name] for name in ("learning_rate", "rate_scale")}


def _is_schedule(value: Any) -> bool:
    return isinstance(value, dict)


def _misfit(
    header: dict[str, Any], version: int, own: dict[str, Any], receiver: Receiver
) -> str | None:
    """Why this algorithm can't go on from that state at all."""
    if header["algorithm"] != own["algorithm"]:
        return f"it was saved by {header['algorithm']}, but this is {own['algorithm']}"
    for name, option in receiver.options.items():
        ours = own["options"][name]
        theirs = header["options"].get(name, ours if version == 1 else option.default)
        if isinstance(option, Correction) and version == 1:
            differs = theirs != ours
        else:
            differs = option.structure(theirs) != option.structure(ours)
        is_free = name in _FREE_OPTIONS or (version == 1 and name == "initial_accumulator_value")
        if differs and not is_free and name in header["options"]:
            return _saved_with(name, theirs, ours)
    if receiver.has_stepped and "bias_correction" in (header["constructed"] or ()):
        theirs, ours = (each["constructed"]["bias_correction"] for each in (header, own))
        return None if theirs == ours else _saved_with("bias_correction", theirs, ours)
    return None


def _difference(header: dict[str, Any], own: dict[str, Any]) -> str | None:
    """How the two optimizers were set up differently, beyond what makes the state unusable."""

    def setup(description: dict[str, Any]) -> dict[str, Any]:
        values = {**description["constructed"], **description["arguments"]}
        values["learning_rate"] = description["schedule"] or values["learning_rate"]
        return values | {"groups": description["groups"]}

    theirs, ours = setup(header), setup(own)
    names = [k for k in ours if k not in _FREE_OPTIONS and not _same({k: ours[k]}, theirs)]
    return "; ".join(_saved_with(name, theirs.get(name), ours[name]) for name in names) or None


class Pairs(NamedTuple):
    #: For each weight the index of its saved state, or None if it starts afresh.
    indices: list[int | None]
    #: Why the saved state of some weights does not fit them.
    misfits: list[str]
    #: Every reason why this is not the very run that was saved.
    objections: list[str]


def pair(
    saved: Checkpoint,
    weights: Sequence[tuple[Variable, WeightSpec, Membership]],
    are_loaded: bool,
    has_stepped: bool,
    is_own: bool,
) -> Pairs:
    """If the weights `are_loaded` already, their values help to identify them."""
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
    """None and 0 are the same decay."""
    return all((value or None) == (others.get(name) or None) for name, value in values.items())


def _saved_with(name: str, theirs: Any, ours: Any) -> str:
    theirs, ours = (
        x["schedule"] if _is_schedule(x) and "schedule" in x else x for x in (theirs, ours)
    )
    return f"it was saved with {name}={theirs!r}, but here {name}={ours!r}"
