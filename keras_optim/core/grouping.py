"""Makes parameter groups, and works out which weights belong to them."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_optim import checks
from keras_optim.backends.base import Variable, path_of
from keras_optim.core.engine import Engine
from keras_optim.rules import options
from keras_optim.state.groups import Group, Members, short_path
from keras_optim.state.settings import UNGROUPED, Membership


class Grouping:
    """Manages an optimizer's parameter groups and its exclusions from weight decay.

    `key_of` returns the key by which Keras identifies a weight.
    """

    def __init__(self, engine: Engine, key_of: Callable[[Variable], Any]) -> None:
        self._engine, self._settings, self._key_of = engine, engine.settings, key_of

    def exclude(self, var_list: Any, var_names: Any) -> None:
        exclusions = Members(options.check_patterns("var_names", var_names or ()))
        exclusions.list_weights(_listed(var_list), self._key_of)
        self._settings.exclusions = exclusions

    def group(
        self,
        var_list: Any,
        var_names: Any,
        multiplier: float,
        name: str | None,
        values: dict[str, Any],
    ) -> Group:
        settings, weights = self._settings, _listed(var_list)
        patterns = options.check_patterns("var_names", var_names or ())
        if not weights and not patterns:
            raise ValueError("A group needs weights in `var_list`, or patterns in `var_names`.")
        allowed = [
            k for k, each in settings.options.items() if each.is_dynamic and k not in UNGROUPED
        ]
        for key in values.keys() - set(allowed):
            hint = "Use `rate_multiplier`" if key in ("learning_rate", "lr") else "It can have"
            raise ValueError(f"A group can't have its own `{key}`. {hint}: {', '.join(allowed)}.")
        group = Group(
            patterns,
            rate_multiplier=checks.real("rate_multiplier", multiplier),
            options={key: self._engine.checked(key, value) for key, value in values.items()},
        )
        for key, value in group.options.items():
            if any(self._engine.cost_of({key: value})):
                raise ValueError(
                    f"A group can't have `{key}={value!r}` while the optimizer has "
                    f"`{key}={settings.values[key]!r}`: that takes another rule or other slots."
                )
        group.list_weights(weights, self._key_of)
        more = f" and {len(weights) - 1} more" * (len(weights) > 1)
        group.name = str(name or " or ".join(patterns) or short_path(group.paths[0]) + more)
        return group

    def by_layer(self, layers: Sequence[keras.Layer], factor: float) -> list[Group]:
        factor, layers = checks.real("factor", factor, above=0.0), list(layers)
        for layer in layers:
            if not isinstance(layer, keras.Layer) or not layer.built:
                raise ValueError(f"`layers` must be built Keras layers, but has {layer!r}.")
        counted = [layer for layer in layers if layer.weights]
        groups = [
            self.group(layer.trainable_weights, None, factor**depth, layer.name, {})
            for layer, depth in zip(counted, reversed(range(len(counted))), strict=True)
            if layer.trainable_weights
        ]
        if not groups:
            raise ValueError("None of `layers` has a trainable weight.")
        return groups

    def add(self, groups: list[Group]) -> None:
        engine, settings, state = self._engine, self._settings, self._engine.state
        has_schedules = any(callable(x) for group in groups for x in group.options.values())
        if state:
            engine.require_access("add_group")
            if has_schedules and state.is_traced:
                raise ValueError(
                    "Can't add a group with a schedule: the training step has been compiled."
                )
            weights = [parameter.weight for parameter in state.parameters]
            for group in groups:
                group.check_matches(weights, list(map(self._key_of, weights)))
        for group in groups:
            taken = {each.name for each in settings.groups}
            group.name += f" {len(taken) + 1}" * (group.name in taken)
            settings.groups.append(group)
            for parameter in state.parameters if state else ():
                if self._takes(group, parameter.weight):
                    number = len(settings.groups) - 1
                    parameter.membership = parameter.membership._replace(group=number)
        engine.write_settings()
        if has_schedules:
            engine.replan()

    def _takes(self, group: Group, weight: Variable) -> bool:
        return group.matches(path_of(weight)) or group.lists(self._key_of(weight))

    def memberships(self, weights: list[Variable]) -> list[Membership]:
        groups, exclusions = self._settings.groups, self._settings.exclusions
        keys = list(map(self._key_of, weights))
        for members in (exclusions, *groups):
            members.find(weights, self._key_of)
        for group in groups:
            group.check_matches(weights, keys)
        if idle := exclusions.idle_patterns([weight.name for weight in weights]):
            warnings.warn(
                f"`exclude_from_weight_decay` was given {idle}, which no weight's name matches. "
                f"The names are {sorted({weight.name for weight in weights})[:12]}. To match a "
                "path, use `add_group(var_names=..., weight_decay=0)`.",
                stacklevel=3,
            )
        listed = [w for w, key in zip(weights, keys, strict=True) if exclusions.lists(key)]
        exclusions.list_weights(listed, self._key_of)
        return [
            Membership(
                max(
                    (i for i, each in enumerate(groups) if self._takes(each, weight)), default=None
                ),
                not (exclusions.matches(weight.name) or exclusions.lists(key)),
            )
            for weight, key in zip(weights, keys, strict=True)
        ]

    def relist(self) -> None:
        """Update each group's list of weights, and the exclusions, after a checkpoint is loaded."""
        state, settings = self._engine.built_stepper().state, self._settings
        excluded = [each.weight for each in state.parameters if not each.membership.decays]
        singled_out = [each for each in excluded if not settings.exclusions.matches(each.name)]
        settings.exclusions.list_weights(singled_out, self._key_of)
        for number, group in enumerate(settings.groups):
            members = [each.weight for each in state.parameters if each.membership.group == number]
            group.list_weights([w for w in members if not group.matches(path_of(w))], self._key_of)
        state.write_settings()


def _listed(var_list: Any) -> list[Variable]:
    weights = [var_list] if hasattr(var_list, "shape") else list(var_list or ())
    for weight in weights:
        if not hasattr(weight, "assign"):
            raise ValueError(f"`var_list` must hold weights, but has {weight!r}.")
    return weights
