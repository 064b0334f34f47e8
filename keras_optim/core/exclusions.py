"""Which weights are left out of weight decay."""

import re
from dataclasses import dataclass, field
from typing import Any

from keras_optim.backends.base import Variable
from keras_optim.core.state import path_of


def short_path(path: str) -> str:
    """The layer's name and the weight's. What comes before them depends on how it was built."""
    return "/".join(path.split("/")[-2:])


@dataclass
class Exclusions:
    """Patterns for names, and single weights: by key in this process, by path from a config."""

    patterns: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    keys: set[Any] | None = None

    def __post_init__(self) -> None:
        for pattern in self.patterns:
            re.compile(pattern)

    def covers(self, weight: Variable, key: Any) -> bool:
        matches = any(re.search(pattern, weight.name) for pattern in self.patterns)
        return matches or self.singles_out(weight, key)

    def singles_out(self, weight: Variable, key: Any) -> bool:
        return short_path(path_of(weight)) in self.paths if self.keys is None else key in self.keys

    def config(self) -> dict[str, list[str]] | None:
        if not self.patterns and not self.paths:
            return None
        return {"patterns": list(self.patterns), "paths": list(self.paths)}
