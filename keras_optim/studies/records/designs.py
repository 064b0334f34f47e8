"""A study's design in experiment tags: a short head, and compressed parts that it lists."""

import base64
import json
import textwrap
import time
import zlib
from collections.abc import Mapping
from typing import Any

from keras_optim.studies.errors import StudyError
from keras_optim.studies.plan.design import MEANINGS, ArmDesign, Candidate, Design, Setting
from keras_optim.tracking.store.client import Store

FORMAT_VERSION = 3
_HEAD_TAG = "keras_optim.study."
_PART_TAG = "keras_optim.part."


def _heads(tags: Mapping[str, str], prefix: str = "") -> list[dict[str, Any]]:
    return [json.loads(text) for key, text in tags.items() if key.startswith(_HEAD_TAG + prefix)]


def _design(head: dict[str, Any], tags: Mapping[str, str]) -> Design:
    if head["format_version"] > FORMAT_VERSION:
        raise StudyError("That study is from a later release. Upgrade keras-optim.")
    if head["format_version"] == 1:
        return _from_format_1(head["design"])
    packed = "".join(tags[key] for key in head["parts"])
    return Design.from_data(json.loads(zlib.decompress(base64.b64decode(packed))))


def _from_format_1(stored: dict[str, Any]) -> Design:
    """Format 1 identifies runs by their arm's name, and does not list the rates that were tried."""
    meanings = MEANINGS if stored["kind"] == "ablate" else {}
    arms = {
        name: ArmDesign([Setting(key=name)], group, meanings.get(name.split()[0], ""))
        for name, group in stored["arms"].items()
    }
    return Design(**{**stored, "arms": arms, "is_complete": True})


def list_format_1(design: Design, arm: str, found: set[float]) -> None:
    """Format 1 has every seed at the listed rates, and at the stored rates that extend them."""
    listed = design.learning_rates
    lower = sorted((rate for rate in found if rate < listed[0]), reverse=True)[: design.extend]
    higher = sorted(rate for rate in found if rate > listed[-1])[: design.extend]
    design.arms[arm].tried = {Candidate(0, rate): design.seeds for rate in lower + listed + higher}


def find(store: Store, experiment: str | None, study: str | None) -> tuple[str, Design]:
    """The experiment and design of the study whose ID starts so, or else of the latest."""
    prefix, search = (study or "").strip().lower(), store.client.search_experiments
    named = (each for each in store.search(search) if experiment in (None, each.name))
    found = [(head, each) for each in named for head in _heads(each.tags, prefix)]
    if not found:
        which = f"study '{study}'" if study else "study"
        where = f"experiment '{experiment}' of " if experiment else ""
        raise StudyError(f"There is no {which} in {where}{store.address}.")
    if study and len({head["design"]["study"] for head, _ in found}) > 1:
        raise StudyError(f"Several studies start with '{study}'. Give more of the ID.")
    head, home = max(found, key=lambda pair: pair[0]["started"])
    return home.experiment_id, _design(head, home.tags)


def of_work(store: Store, experiment_id: str, work: str) -> list[Design]:
    """The studies of a problem that is described alike, the oldest first."""
    with store.guarded():
        tags = store.client.get_experiment(experiment_id).tags
    heads = sorted(_heads(tags), key=lambda head: head["started"])
    return [_design(head, tags) for head in heads if head.get("work") == work]


def save(store: Store, experiment_id: str, design: Design) -> None:
    """An unfinished design never replaces a finished one, whose verdict would be lost.

    The parts go to the tags that the stored head does not list, so a reader sees no mix.
    """
    packed = base64.b64encode(zlib.compress(json.dumps(design.as_data()).encode())).decode()
    with store.guarded():
        stored = store.client.get_experiment(experiment_id).tags
        earlier = _heads(stored, design.study)
        if earlier and not design.is_complete and _design(earlier[0], stored).is_complete:
            return
        side = "b" if earlier and earlier[0]["parts"][0].endswith(".a0") else "a"
        parts = enumerate(textwrap.wrap(packed, store.limits.characters))
        tags = {f"{_PART_TAG}{design.study}.{side}{number}": part for number, part in parts}
        head = {"format_version": FORMAT_VERSION, "started": time.time(), "parts": list(tags)}
        head |= {"work": design.work, "design": {"study": design.study}}
        for key, value in (tags | {_HEAD_TAG + design.study: json.dumps(head)}).items():
            store.client.set_experiment_tag(experiment_id, key, value)
