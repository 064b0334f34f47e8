"""The base class of modifiers."""

import copy
import dataclasses
from typing import Any, Self

import keras

from keras_optim.backends.base import Variable
from keras_optim.core import arguments
from keras_optim.core.keras_hooks import unwrap
from keras_optim.core.optimizer import Optimizer
from keras_optim.interop import adoption
from keras_optim.interop.keras_source import from_keras
from keras_optim.rules import options
from keras_optim.rules.composition import ModifierFormulas, modified
from keras_optim.rules.rule import Rule, Weight, overrides
from keras_optim.state import matrices


@dataclasses.dataclass
class _Wrapped:
    """Keeps Keras from saving the wrapped optimizer as a second one."""

    optimizer: Optimizer


class Modifier(ModifierFormulas, Optimizer):
    """Base class. A modifier declares its options, and defines `modify` or `modify_gradient`.

    The result is an ordinary optimizer, with the options of both. It starts as a copy of the
    wrapped one, groups and state included, and leaves that one as it is.

    Args:
        optimizer: One of ours. Keras' own, or its name, is converted by `from_keras`.
        name: As in Keras.
    """

    _wrapped: _Wrapped

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        own, values = self.declared_options(), arguments.bind(type(self), positional, keywords)
        inner = self._as_ours(values.pop("optimizer"))
        if inner.loader.waiting:
            inner.loaded_stepper()
        inner.engine.read_settings()
        theirs, rate = inner.engine.settings, inner.engine.rate_number()
        name = type(self).__name__
        if name in inner.algorithm.split("+"):
            raise ValueError(f"{name} can't wrap {inner.algorithm}, which has it already.")
        if shared := own.keys() & theirs.options.keys():
            raise ValueError(f"{name} can't wrap {inner.algorithm}: both have `{min(shared)}`.")
        values["learning_rate"] = inner.engine.rate.source if rate is None else rate
        self.__dict__["shaping_options"] = (*inner.shaping_options, *self.shaping_options)
        self._set_up(theirs.options | own, theirs.values | values)
        settings = self.engine.settings
        settings.rate_scale, settings.exclusions = theirs.rate_scale, copy.copy(theirs.exclusions)
        settings.groups = list(map(copy.copy, theirs.groups))
        self.__dict__.update(
            _wrapped=_Wrapped(self._sharing_options(inner)), _original=_Wrapped(inner)
        )

    def finish_construction(self) -> None:
        super().finish_construction()
        self.engine.sample()  # Traces the rule, so that an invalid combination raises now.
        if (original := self.__dict__.pop("_original").optimizer).built:
            adoption.continue_from(self, original)

    @classmethod
    def declared_options(cls) -> dict[str, options.Option]:
        common = options.declared_in(Optimizer)
        return {name: each for name, each in options.declared_in(cls).items() if name not in common}

    @classmethod
    def first_argument(cls) -> tuple[str, Any]:
        return "optimizer", options.NO_DEFAULT

    def _as_ours(self, given: Any) -> Optimizer:
        name = type(self).__name__
        optimizer = keras.optimizers.get(given) if isinstance(given, str) else given
        if not isinstance(optimizer, keras.Optimizer):
            raise ValueError(f"{name} wraps an optimizer, as in `{name}(AdamW())`, not {given!r}.")
        if unwrap(optimizer) != [optimizer]:
            wrapper = type(optimizer).__name__
            raise ValueError(f"{name} can't wrap {wrapper}. Put {wrapper} around {name} instead.")
        return from_keras(optimizer)

    def _sharing_options(self, optimizer: Optimizer) -> Optimizer:
        """A shallow copy, whose formulas read this optimizer's options in place of its own."""
        twin, own = object.__new__(type(optimizer)), vars(optimizer)
        plain = own.keys() - {
            "_variables",
            "_trainable_variables",
            "_model_variables_moving_average",
            "_tracker",
        }
        twin.__dict__.update(
            {name: own[name] for name in plain}, engine=self.engine, loader=self.loader
        )
        if isinstance(optimizer, Modifier):
            twin.__dict__["_wrapped"] = _Wrapped(self._sharing_options(optimizer.wrapped()))
        return twin

    def wrapped(self) -> Optimizer:
        """The wrapped optimizer, for its formulas only: it holds no state. For internal use."""
        return self._wrapped.optimizer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_wrapped" not in vars(self):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self.wrapped(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_wrapped" in vars(self):
            layer: Any = self
            while isinstance(layer, Modifier):
                layer = layer.wrapped()
                if name in Optimizer.plain_arguments(layer):
                    layer.__dict__[name] = value
        super().__setattr__(name, value)

    def make_rule(self) -> Rule:
        if overrides(self, "averaged_weight") and self.use_ema:
            raise ValueError(
                f"{type(self).__name__} can't be used with `use_ema=True`: each keeps its own "
                "average of the weights, and a model can be evaluated with only one."
            )
        return modified(self.wrapped().make_rule(), self)

    def has_own_average(self) -> bool:
        return super().has_own_average() or self.wrapped().has_own_average()

    def describe_weights(self, weights: list[Variable]) -> list[Weight]:
        pairs = zip(self.wrapped().describe_weights(weights), matrices.find(weights), strict=True)
        return [each._replace(layer_matrix=each.matrix or matrix) for each, matrix in pairs]

    @property
    def algorithm(self) -> str:
        return f"{type(self).__name__}+{self.wrapped().algorithm}"

    def plain_arguments(self) -> dict[str, Any]:
        return self.wrapped().plain_arguments() | super().plain_arguments()

    def wrapped_classes(self) -> list[dict[str, Any]]:
        """The classes of the wrapped optimizers, outermost first, in Keras' config format."""
        cls, inner = type(self.wrapped()), self.wrapped()
        names = {
            "class_name": cls.__name__,
            "registered_name": keras.saving.get_registered_name(cls),
        }
        within = inner.wrapped_classes() if isinstance(inner, Modifier) else []
        return [{"module": cls.__module__, **names}, *within]

    def get_config(self) -> dict[str, Any]:
        """One flat config with the options of this modifier and of all that it wraps."""
        return super().get_config() | {"wraps": self.wrapped_classes()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        (inner, *within), names = config["wraps"], {*cls.declared_options(), *arguments.names(cls)}
        rest = {name: value for name, value in config.items() if name not in (*names, "wraps")}
        inner = inner | {"config": rest | ({"wraps": within} if within else {})}
        own = {name: value for name, value in config.items() if name in names}
        wrapped = keras.saving.deserialize_keras_object(inner, custom_objects)
        return super().from_config(own | {"optimizer": wrapped}, custom_objects)
