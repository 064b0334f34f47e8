"""Lookahead beside the backend's own."""

import keras_optim
from benchmarks.cases import CASES, SHAPES
from benchmarks.steps import ON, driver, step_of, tensors
from benchmarks.timing import milliseconds, race, ratio, table


def lookahead(_names):
    """A turn is six steps, so that it holds one update of the slow weights."""
    if not hasattr(driver, "lookahead_peer"):
        return
    rows = []
    for size, shapes in SHAPES.items():
        name, peer = driver.lookahead_peer(lambda shapes=shapes: tensors(shapes))
        ours = step_of(keras_optim, CASES["AdamW"].ours, shapes, modifier="Lookahead")
        steps = {"ours": ours, "peer": peer}
        times = race({k: lambda f=f: [f() for _ in range(6)] for k, f in steps.items()}, 7)
        rows.append([size, milliseconds(times["ours"] / 6), ratio(*times.values()), name])
    table(f"{ON}: a step of Lookahead(AdamW)", ["weights", "ours", "÷ peer", "peer"], rows)
