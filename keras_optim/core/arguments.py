"""Turns a class's declared options into its constructor's signature."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from keras_optim.core import spelling
from keras_optim.rules.options import NO_DEFAULT

_Parameter = inspect.Parameter
#: Methods that Keras' own step calls. Ours never does, so an override would be silently ignored.
_KERAS_HOOKS = (
    *("update_step", "_backend_update_step", "_backend_apply_gradients", "_parallel_update_step"),
    *("_clip_gradients", "_apply_weight_decay", "_use_weight_decay"),
    *("_update_model_variables_moving_average", "_distributed_tf_update_step"),
)


class Declarative(type):
    """The metaclass of optimizers.

    It rejects overrides of Keras' step methods, builds the signature from the declared options, and
    calls `finish_construction` after the outermost `__init__` has returned.
    """

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        for base in cls.__mro__:
            overridden = [name for name in _KERAS_HOOKS if name in vars(base)]
            if overridden and not base.__module__.startswith("keras."):
                raise TypeError(
                    f"{base.__name__} overrides `{overridden[0]}`, which keras-optim's step never "
                    "calls. Write the algorithm as `rule(self, gradient, slots, step)` instead: "
                    "see `help(keras_optim.Optimizer)`."
                )
        optimizer = super().__call__(*arguments, **keywords)
        optimizer.finish_construction()
        return optimizer

    @property
    def __signature__(cls) -> inspect.Signature:
        owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
        if owner.__module__.startswith("keras_optim."):
            return signature(cls)
        own = inspect.signature(vars(owner)["__init__"])
        return own.replace(parameters=list(own.parameters.values())[1:])


def signature(cls: Any) -> inspect.Signature:
    leading, default = cls.first_argument()
    defaults = {name: option.default for name, option in cls.declared_options().items()}
    defaults = {leading: default, **defaults, "name": None}
    first = [name for name in (leading, *cls.positional) if name in defaults]
    return inspect.Signature(
        [
            *(
                _Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD, default=defaults[name])
                for name in first
            ),
            *(
                _Parameter(name, _Parameter.KEYWORD_ONLY, default=default)
                for name, default in defaults.items()
                if name not in first and default is not NO_DEFAULT
            ),
        ]
    )


def names(cls: type) -> set[str]:
    """The argument names of the class's constructor, also if a subclass wrote its own."""
    return {*inspect.signature(cls).parameters, "name"}


def bind(cls: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments by name, with defaults filled in and options validated."""
    declared, known = cls.declared_options(), signature(cls)
    keywords = _without_ignored(keywords, declared)
    for name in keywords.keys() - declared.keys() - known.parameters.keys():
        raise ValueError(
            spelling.unknown_argument(cls.__name__, name, {*known.parameters, *declared})
        )
    bound = known.bind(*arguments, **{k: v for k, v in keywords.items() if k in known.parameters})
    bound.apply_defaults()
    values = {**keywords, **bound.arguments}
    return {k: declared[k].check(k, v) if k in declared else v for k, v in values.items()}


def _without_ignored(keywords: Mapping[str, Any], declared: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the arguments that Keras accepts but ignores, so that existing scripts still run."""
    kept = dict(keywords)
    if "decay" not in declared and kept.pop("decay", None) is not None:
        advice = spelling.FOREIGN["decay"]
        warnings.warn(f"`decay` is ignored, as it is by Keras. Use {advice}.", stacklevel=5)
    idle: dict[str, Any] = {"loss_scale_factor": 0, "ema_overwrite_frequency": 0}
    idle |= {} if kept.get("use_ema") else {"ema_momentum": None}
    return {k: v for k, v in kept.items() if not (k in idle and v == idle[k])}
