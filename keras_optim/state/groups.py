"""Sets of weights with their own settings: parameter groups, and exclusions from weight decay."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from keras_optim.backends.base import Variable, path_of
from keras_optim.state.schedule import serialized


def short_path(path: str) -> str:
    """The last two parts, "layer/weight". Earlier parts depend on how the model was built."""
    return "/".join(path.split("/")[-2:])


@dataclasses.dataclass
class Members:
    """A set of weights, given as patterns, as variables, or as paths from a saved config."""

    patterns: list[str] = dataclasses.field(default_factory=list)
    paths: list[str] = dataclasses.field(default_factory=list)
    keys: set[Any] | None = None

    def list_weights(self, weights: Iterable[Variable], key_of: Callable[[Variable], Any]) -> None:
        weights = list(weights)
        self.paths = list(map(path_of, weights))
        self.keys = set(map(key_of, weights))

    def find(self, weights: list[Variable], key_of: Callable[[Variable], Any]) -> None:
        """Find the weights for the paths from a saved config, even if the model was renamed."""
        if self.keys is not None:
            return
        paths = list(map(path_of, weights))
        has_root = len({path.partition("/")[0] for path in paths}) == 1
        inner = [path.partition("/")[2] if has_root else path for path in paths]
        for names in (paths, inner):
            found = [w for w, name in zip(weights, names, strict=True) if self._has_path(name)]
            if found:
                self.keys = set(map(key_of, found))
                return

    def _has_path(self, name: str) -> bool:
        """A path lacks its outer parts if the layer was built on its own."""
        return any(
            f"/{name}".endswith(f"/{each}") or ("/" in name and each.endswith(f"/{name}"))
            for each in self.paths
        )

    def lists(self, key: Any) -> bool:
        return key in (self.keys or ())

    def matches(self, text: str) -> bool:
        return any(re.search(pattern, text) for pattern in self.patterns)

    def idle_patterns(self, texts: list[str]) -> list[str]:
        return [each for each in self.patterns if not any(re.search(each, text) for text in texts)]

    def config(self) -> dict[str, Any]:
        return {"patterns": list(self.patterns), "paths": list(self.paths)}


@dataclasses.dataclass
class Group(Members):
    name: str = ""
    rate_multiplier: float = 1.0
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Whether it has been seen to match. After that, its weights may be frozen without an error.
    has_matched: bool = False

    def check_matches(self, weights: list[Variable], keys: list[Any]) -> None:
        paths = list(map(path_of, weights))
        idle = self.idle_patterns(paths)
        if not self.has_matched and (idle or not (self.patterns or any(map(self.lists, keys)))):
            what = f"The pattern {idle[0]!r} of `var_names`" if idle else "`var_list`"
            message = (
                f"{what} in the group '{self.name}' matches none of the weights that train. "
                f"Their paths are {', '.join(paths[:6])}{', ...' * (len(paths) > 6)}."
            )
            if idle or self.keys is not None:
                raise ValueError(message)
            # It came from a file, which must open even if Keras has numbered the layers anew.
            warnings.warn(f"{message} Add the group again.", stacklevel=2)
        self.has_matched = True

    def config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            **super().config(),
            "rate_multiplier": self.rate_multiplier,
            "options": {name: serialized(value) for name, value in self.options.items()},
            "has_matched": self.has_matched,
        }
