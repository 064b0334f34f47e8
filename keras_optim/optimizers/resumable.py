"""Saving and loading. What the user compiled decides whether saved state resumes."""

import contextlib
import json
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable, path_of
from keras_optim.optimizers.grouped import Grouped
from keras_optim.rules.options import Correction
from keras_optim.state import checkpoint, owners, pairing
from keras_optim.state.checkpoint import Checkpoint, CheckpointError
from keras_optim.state.form import Form
from keras_optim.state.settings import Membership
from keras_optim.state.state import as_array, set_counter

#: These change how a step is computed or how the state is stored, not what it means.
_FREE_OPTIONS = ("fused", "state_dtype", "ns_dtype")
_KEEPING = (
    "To keep the state, compile the optimizer as the saved one was, and assign any new values "
    "after loading"
)
_FROM_KERAS = "To keep the state, load it into Keras' optimizer and use `keras_optim.from_keras`"


class _Loading(NamedTuple):
    """A checkpoint on its way to the weights, which an optimizer has only once it is built."""

    saved: Checkpoint
    #: Whether the model's weights were loaded first, so that their values identify them.
    has_weights: bool
    #: Whether the optimizer was made from the same file's config.
    is_own: bool
    #: Whether a model was too, so that some weights may be new or gone.
    is_reloaded: bool
    #: The values that loading has replaced, and those that it gave them.
    before: dict[str, Any]
    after: dict[str, Any]


class Resumable(Grouped):
    _constructed: dict[str, Any]
    _pending: _Loading | None = None

    @property
    def _has_stepped(self) -> bool:
        """State that was only loaded does not count."""
        return self._state is not None and self._state.has_stepped

    def _values(self) -> dict[str, Any]:
        """The numbers that a callback may have changed."""
        self._read_settings()
        values = {name: self._settings.values.get(name) for name in self._constructed}
        return values | {
            "learning_rate": self._rate_number(),
            "rate_scale": self._settings.rate_scale,
        }

    def _set_values(self, values: dict[str, Any]) -> None:
        settings, variable = self._settings, self._rate.variable
        settings.values.update({k: v for k, v in values.items() if k in settings.options})
        settings.rate_scale = values.get("rate_scale", settings.rate_scale)
        if variable is not None and values.get("learning_rate") is not None:
            settings.typed_rate = values["learning_rate"]
            backend.assign(variable, np.asarray(settings.typed_rate, variable.dtype))
        self._write_settings()
        if settings.baked & values.keys():
            self._replan()

    def _describe(self) -> dict[str, Any]:
        values, settings = self._values(), self._settings
        description = {
            "algorithm": type(self).__name__,
            "constructed": self._constructed,
            "options": settings.values,
            "arguments": self._plain_arguments(),
            "learning_rate": values["learning_rate"],
            "rate_scale": values["rate_scale"],
            "schedule": self._rate.describe(),
            "groups": [
                [each.patterns, each.rate_multiplier, each.options] for each in settings.groups
            ],
        }
        return dict(json.loads(json.dumps(description, default=lambda each: type(each).__name__)))

    def save_own_variables(self, store: Any) -> None:
        if self._pending:
            self._pending.saved.save(store, self._describe())
        elif self._state:
            checkpoint.save(store, self._describe(), self._state)

    def load_own_variables(self, store: Any) -> None:
        path, keys = getattr(store, "_h5_entry_path", None) or "", set(store.keys())
        self._undo_wrappers_load()
        if "header" not in keys:
            # Keras saves a step count and a rate even for an optimizer that was never built.
            if not keys <= {"0", "1"} or (keys and np.asarray(store["0"]).any()):
                self._refuse("it comes from one of Keras' own optimizers", _FROM_KERAS)
            return
        saved = Checkpoint(store)
        header, own = saved.header, self._describe()
        values = {
            name: header["options"].get(name)
            for name in self._constructed
            if name in header["options"]
        }
        values |= {name: header[name] for name in ("learning_rate", "rate_scale")}
        is_own = self._is_copy and not self._has_stepped and _same(values, self._values())
        is_own &= all(header.get(name, own[name]) == own[name] for name in ("schedule", "groups"))
        if misfit := self._misfit(header, own):
            self._refuse(misfit)
            return
        difference = None if is_own else _difference(header, own)
        if difference and not self._has_stepped:
            self._refuse(difference)
            return
        # Keras loads a model's layers before its `optimizer`, but other attributes by name.
        has_weights = "optimizer" in path.split("/")
        loading = _Loading(
            saved, has_weights, is_own, is_own and bool(path), self._values(), values
        )
        if self._state:
            parameters = self._state.parameters
            weights, forms = (
                [each.weight for each in parameters],
                [each.form for each in parameters],
            )
            indices = self._pair(loading, weights, forms, [each.membership for each in parameters])
            if indices is None:
                return
        if difference:
            _warn(f"The optimizer's state is loaded, but it keeps its own options: {difference}.")
            loading = loading._replace(after={})
        self._take_options(loading)
        if self._state:
            self._restore(loading, indices or [])
        else:
            self.__dict__["_pending"] = loading
            set_counter(self._iterations, header["batches"])
        if saved.has_set_aside:
            self._resume_before_training()
        if saved.is_first_format and self._is_wrapped:
            self._load_wrappers(store, path)

    def _undo_wrappers_load(self) -> None:
        """A built wrapper has already copied the file's numbers over ours, by position."""
        state = self._state
        if self._is_wrapped and state and not state.holds_settings():
            self._set_values({"learning_rate": self._settings.typed_rate})

    def _misfit(self, header: dict[str, Any], own: dict[str, Any]) -> str | None:
        """Why this algorithm can't go on from that state at all."""
        if header["algorithm"] != own["algorithm"]:
            return f"it was saved by {header['algorithm']}, but this is {own['algorithm']}"
        is_first_format = header["constructed"] is None
        for name, option in self._settings.options.items():
            ours = own["options"][name]
            theirs = header["options"].get(name, ours)
            if isinstance(option, Correction) and is_first_format:
                differs = theirs != ours
            else:
                differs = option.structure(theirs) != option.structure(ours)
            is_free = name in _FREE_OPTIONS or (
                is_first_format and name == "initial_accumulator_value"
            )
            if differs and not is_free:
                return _saved_with(name, theirs, ours)
        if self._has_stepped and "bias_correction" in (header["constructed"] or ()):
            theirs, ours = (each["constructed"]["bias_correction"] for each in (header, own))
            return None if theirs == ours else _saved_with("bias_correction", theirs, ours)
        return None

    def _pair(
        self,
        loading: _Loading,
        weights: list[Variable],
        forms: list[Form],
        memberships: list[Membership],
    ) -> list[int | None] | None:
        """For each weight the index of its state. None if the optimizer starts afresh."""
        saved = loading.saved
        indices = pairing.pair_up(weights, saved.entries, loading.has_weights)
        is_first_format = saved.is_first_format
        reasons = []
        for place, (weight, index) in enumerate(zip(weights, indices, strict=True)):
            if index is None:
                if not (pairing.is_adapter(weight) and len(weights) == len(saved.entries)):
                    reasons.append(pairing.why_unpaired(weight, saved.entries))
            elif misfit := saved.misfit(index, forms[place]):
                reasons.append(misfit)
                indices[place] = None
                if loading.is_reloaded:
                    _warn(f"One weight's saved state does not fit, so it starts afresh: {misfit}.")
            elif saved.membership(index) != memberships[place] and not (
                is_first_format or self._has_stepped or loading.is_own
            ):
                reasons.append(f"'{path_of(weight)}' was in another group, or decayed differently")
        if not (is_first_format or self._has_stepped):
            unused = [
                e for i, e in enumerate(saved.entries) if e["trainable"] and i not in set(indices)
            ]
            reasons += [
                f"it trained '{entry['path']}', which is not trained here"
                for entry in unused
                if "/lora_" not in entry["path"]
            ]
        if reasons and not loading.is_reloaded:
            self._refuse(reasons[0])
            return None
        return indices

    def _take_options(self, loading: _Loading) -> None:
        header, before = loading.saved.header, loading.before
        is_first_format = loading.saved.is_first_format
        replaced = [
            f"{name}={before[name]!r} by {value!r}"
            for name, value in loading.after.items()
            if not _same({name: value}, before)
            and not (name == "learning_rate" and None in (value, before[name]))
            and (is_first_format or self._was_assigned(name, before))
        ]
        if replaced:
            why = "has format 1, which always resumes" if is_first_format else "resumes"
            _warn(
                f"This checkpoint {why}. It replaced the compiled {', '.join(replaced)}. To train "
                "with other values, assign them after loading."
            )
        if loading.is_own and not is_first_format:
            self.__dict__["_constructed"] = header["constructed"]
        self._set_values(loading.after)

    def _was_assigned(self, name: str, values: dict[str, Any]) -> bool:
        """By the script, since the optimizer was constructed and before any step or load."""
        is_new = not (self._has_stepped or as_array(self._iterations))
        return (
            is_new
            and name in self._constructed
            and not _same({name: values[name]}, self._constructed)
        )

    def _restore(self, loading: _Loading, indices: Sequence[int | None]) -> None:
        saved, state = loading.saved, self._built_stepper().state
        saved.restore(state, indices)
        if not (loading.is_own or saved.is_first_format):
            return
        # A config lists weights by names that another process may have given to others.
        for parameter, index in zip(state.parameters, indices, strict=True):
            if index is not None:
                group, decays = saved.membership(index)
                group = group if loading.is_own else parameter.membership.group
                parameter.membership = Membership(group, decays)
        settings, parameters = self._settings, state.parameters
        excluded = [each.weight for each in parameters if not each.membership.decays]
        singled_out = [
            weight for weight in excluded if not settings.exclusions.matches(weight.name)
        ]
        settings.exclusions.list_weights(singled_out, self._var_key)
        for place, own in enumerate(settings.groups):
            members = [each.weight for each in parameters if each.membership.group == place]
            own.list_weights([w for w in members if not own.matches(path_of(w))], self._var_key)
        state.write_settings()

    def _refuse(self, reason: str, advice: str = _KEEPING) -> None:
        """Start afresh, unless that would throw away steps that this optimizer has taken."""
        if self._has_stepped:
            raise CheckpointError(f"{reason}, and this optimizer has already stepped")
        _warn(
            f"The model's weights are loaded, and the optimizer starts afresh as compiled, because "
            f"the saved state does not fit it: {reason}. {advice}."
        )
        if loading := self._pending:
            now = self._values()
            self._set_values(
                {k: v for k, v in loading.before.items() if now[k] == loading.after.get(k)}
            )
        elif self._is_wrapped or as_array(self._iterations):
            # A wrapper, or an earlier file, has written to the variables.
            self._set_values(self._constructed | {"rate_scale": 1.0})
        self.__dict__["_pending"] = None
        if self._state and (self._is_wrapped or as_array(self._iterations)):
            self._state.restart()
        set_counter(self._iterations, 0)

    def _load_wrappers(self, store: Any, path: str) -> None:
        """A wrapper loads by position, so it skips format 1, which had fewer variables."""
        wrappers = [each for each in owners.wrappers_of(self._iterations) if each.built]
        outermost = (
            "/".join(path.split("/")[: path.split("/").index("optimizer") + 1])
            if "optimizer/" in path
            else None
        )
        if not (wrappers and outermost):
            return
        group = store.get(outermost)
        own = [variable for wrapper in wrappers for variable in vars(wrapper)["_variables"]]
        with contextlib.suppress(KeyError):
            for index, variable in enumerate(own):
                variable.assign(group[str(index)])

    def _resume_before_training(self) -> None:
        raise NotImplementedError


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _same(values: dict[str, Any], others: dict[str, Any]) -> bool:
    """None and 0 are the same decay."""
    return all((value or None) == (others.get(name) or None) for name, value in values.items())


def _saved_with(name: str, theirs: Any, ours: Any) -> str:
    return f"it was saved with {name}={theirs!r}, but here {name}={ours!r}"


def _difference(header: dict[str, Any], own: dict[str, Any]) -> str | None:
    """How the two optimizers were set up differently, beyond what makes the state unusable."""
    if header["constructed"] is None:
        return None

    def setup(description: dict[str, Any]) -> dict[str, Any]:
        values = {**description["constructed"], **description["arguments"]}
        values["learning_rate"] = description["schedule"] or values["learning_rate"]
        return values | {"groups": description["groups"]}

    theirs, ours = setup(header), setup(own)
    names = [name for name in ours if not _same({name: ours[name]}, theirs)]
    return "; ".join(_saved_with(name, theirs.get(name), ours[name]) for name in names) or None
