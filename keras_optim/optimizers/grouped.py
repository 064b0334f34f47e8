"""Treating some weights apart: groups, and exclusions from decay."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_optim import checks
from keras_optim.backends.base import Variable, path_of
from keras_optim.optimizers.tunable import Tunable
from keras_optim.rules import options
from keras_optim.state.groups import Group, Members, short_path
from keras_optim.state.settings import UNGROUPED, Membership


class Grouped(Tunable):
    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Leave out these weights, and those whose name matches one of the patterns."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        exclusions = Members(options.check_patterns("var_names", var_names or ()))
        exclusions.list_weights(_listed(var_list), self._var_key)
        self._settings.exclusions = exclusions

    def add_group(
        self,
        var_list: Sequence[Variable] | None = None,
        var_names: Sequence[str] | str | None = None,
        rate_multiplier: float = 1.0,
        *,
        name: str | None = None,
        **values: Any,
    ) -> None:
        """Give some weights their own rate and numeric options.

        A weight belongs to the last group that takes it, and to that one alone.

        Args:
            var_list: Weights.
            var_names: Regular expressions, which are searched for in each weight's path.
            rate_multiplier: The group's rate is the optimizer's times this.
            name: For messages and for MLflow. By default made from the patterns or the paths.
            **values: Live options, such as `weight_decay` or `beta_2`.
        """
        self._add_groups([self._group(_listed(var_list), var_names, rate_multiplier, name, values)])

    def decay_by_layer(self, layers: Sequence[keras.Layer], factor: float) -> None:
        """Give the last layer the full rate, and each earlier one `factor` times the next one's.

        Each layer that has trainable weights becomes a group. Layers without any weights, such
        as dropout, are not counted. Weights of other layers keep the full rate.
        """
        factor, layers = checks.real("factor", factor, above=0.0), list(layers)
        for layer in layers:
            if not isinstance(layer, keras.Layer) or not layer.built:
                raise ValueError(f"`layers` must be built Keras layers, but has {layer!r}.")
        counted = [layer for layer in layers if layer.weights]
        groups = [
            self._group(layer.trainable_weights, None, factor**depth, layer.name, {})
            for layer, depth in zip(counted, reversed(range(len(counted))), strict=True)
            if layer.trainable_weights
        ]
        if not groups:
            raise ValueError("None of `layers` has a trainable weight.")
        self._add_groups(groups)

    def _group(
        self,
        weights: list[Variable],
        var_names: Any,
        multiplier: float,
        name: str | None,
        values: dict[str, Any],
    ) -> Group:
        settings, patterns = self._settings, options.check_patterns("var_names", var_names or ())
        if not weights and not patterns:
            raise ValueError("A group needs weights in `var_list`, or patterns in `var_names`.")
        allowed = [k for k, each in settings.options.items() if each.width and k not in UNGROUPED]
        for key in values.keys() - set(allowed):
            hint = "Use `rate_multiplier`" if key in ("learning_rate", "lr") else "It can have"
            raise ValueError(f"A group can't have its own `{key}`. {hint}: {', '.join(allowed)}.")
        group = Group(
            patterns,
            rate_multiplier=checks.real("rate_multiplier", multiplier),
            options={key: settings.options[key].check(key, value) for key, value in values.items()},
        )
        for key, value in group.options.items():
            if any(self._cost_of({key: value})):
                raise ValueError(
                    f"A group can't have `{key}={value!r}` while the optimizer has "
                    f"`{key}={settings.values[key]!r}`: that takes another rule or other slots."
                )
        group.list_weights(weights, self._var_key)
        more = f" and {len(weights) - 1} more" * (len(weights) > 1)
        group.name = str(name or " or ".join(patterns) or short_path(group.paths[0]) + more)
        return group

    def _add_groups(self, groups: list[Group]) -> None:
        settings, state = self._settings, self._state
        if state:
            self._require_access("add_group")
            weights = [parameter.weight for parameter in state.parameters]
            for group in groups:
                group.check_matches(weights, list(map(self._var_key, weights)))
        for group in groups:
            taken = {each.name for each in settings.groups}
            group.name += f" {len(taken) + 1}" * (group.name in taken)
            settings.groups.append(group)
            for parameter in state.parameters if state else ():
                if self._takes(group, parameter.weight):
                    place = len(settings.groups) - 1
                    parameter.membership = parameter.membership._replace(group=place)
        self._write_settings()

    def _takes(self, group: Group, weight: Variable) -> bool:
        return group.matches(path_of(weight)) or group.lists(self._var_key(weight))

    def _memberships(self, weights: list[Variable]) -> list[Membership]:
        settings, keys = self._settings, list(map(self._var_key, weights))
        exclusions = settings.exclusions
        for members in (exclusions, *settings.groups):
            members.find(weights, self._var_key)
        for group in settings.groups:
            group.check_matches(weights, keys)
        if idle := exclusions.idle_patterns([weight.name for weight in weights]):
            warnings.warn(
                f"`exclude_from_weight_decay` was given {idle}, which no weight's name matches. "
                f"The names are {sorted({weight.name for weight in weights})[:12]}. To match a "
                "path, use `add_group(var_names=..., weight_decay=0)`.",
                stacklevel=3,
            )
        listed = [w for w, key in zip(weights, keys, strict=True) if exclusions.lists(key)]
        exclusions.list_weights(listed, self._var_key)
        return [
            Membership(
                max(
                    (i for i, each in enumerate(settings.groups) if self._takes(each, weight)),
                    default=None,
                ),
                not (exclusions.matches(weight.name) or exclusions.lists(key)),
            )
            for weight, key in zip(weights, keys, strict=True)
        ]


def _listed(var_list: Any) -> list[Variable]:
    weights = [var_list] if hasattr(var_list, "shape") else list(var_list or ())
    for weight in weights:
        if not hasattr(weight, "assign"):
            raise ValueError(f"`var_list` must hold weights, but has {weight!r}.")
    return weights
