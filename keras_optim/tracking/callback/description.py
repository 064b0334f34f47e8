"""A run's parameters and tags."""

import importlib
import json
import platform
import re
from collections.abc import Sequence
from typing import Any

import keras
import mlflow

import keras_optim
from keras_optim.backends.active import backend
from keras_optim.interop import keras_internals


def suffixes(optimizers: list[keras.Optimizer]) -> list[str]:
    """A metric suffix for each member of a `MultiOptimizer`, such as "/0_adam"."""
    return [f"/{i}_{each.name}" if len(optimizers) > 1 else "" for i, each in enumerate(optimizers)]


def parameters(optimizer: keras.Optimizer, suffix: str = "") -> dict[str, str]:
    """The class and the arguments of the optimizers inside any wrappers."""
    inner = keras_internals.unwrap(optimizer)
    names = (getattr(each, "algorithm", type(each).__name__) for each in inner)
    params = {f"optimizer{suffix}": "+".join(names)}
    if optimizer is not inner[0]:
        params[f"optimizer_wrapper{suffix}"] = type(optimizer).__name__
    for each, member in zip(inner, suffixes(inner), strict=True):
        config = each.get_config()
        config.pop("name", None)
        # A modifier's list of classes is left out, since `algorithm` names them.
        config.pop("wraps", None)
        if "learning_rate" in config and isinstance(
            keras_internals.rate_source(each), keras.Variable
        ):
            config["learning_rate"] = tidy(config["learning_rate"])
        groups = _of_groups(config.pop("groups", None) or ())
        params |= {f"{name}{suffix}{member}": _text(v) for name, v in (config | groups).items()}
    return params


def group_names(given: Sequence[str]) -> list[str]:
    """Unique group names that MLflow accepts. A given name may be a regular expression."""
    names: list[str] = []
    for number, each in enumerate(given, 1):
        name = "_".join(re.findall(r"[\w-]+", each))[:100] or str(number)
        names.append(f"{name}_{number}" if name in names else name)
    return names


def _of_groups(groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, group in zip(group_names([each["name"] for each in groups]), groups, strict=True):
        lists = {key: ", ".join(group[key]) for key in ("patterns", "paths") if group.get(key)}
        values = {"rate_multiplier": tidy(group["rate_multiplier"]), **group["options"], **lists}
        params |= {f"group.{name}.{key}": value for key, value in values.items()}
    return params


def tidy(rate: float) -> float:
    """Round away float32's error, so that 0.0010000000474974513 is logged as 0.001."""
    return float(f"{rate:.7g}")


def _text(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    if value.get("class_name") == "__lambda__":
        return "<lambda>"
    if isinstance(value.get("config"), dict):
        arguments = ", ".join(f"{k}={_text(v)}" for k, v in value["config"].items() if k != "name")
        return f"{value['class_name']}({arguments})"
    return value["config"] if "class_name" in value else json.dumps(value, default=str)


def environment() -> dict[str, str]:
    name = keras.config.backend()
    return {
        "backend": name,
        "device": backend.device_name(),
        f"{name}_version": str(importlib.import_module(name).__version__),
        "keras_version": keras.__version__,
        "keras_optim_version": keras_optim.__version__,
        "mlflow_version": mlflow.__version__,
        "python_version": platform.python_version(),
    }
