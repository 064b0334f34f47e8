"""The optimizer step alone, beside its peers."""

import functools
import importlib
import math
import os
import statistics
import subprocess
import sys
import tempfile

import keras
import numpy as np

import keras_optim
from benchmarks.cases import CASES, EMBEDDING, MATRIX_CASES, MATRIX_SHAPES, SHAPES, TOUCHED_ROWS
from benchmarks.timing import milliseconds, race, ratio, table

BACKEND = keras.config.backend()
ON = "On " + {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}[BACKEND]
driver = importlib.import_module(f"benchmarks.on_{BACKEND}")


@functools.cache
def _values(shape):
    # Away from zero, so that no average decays into slow denormal numbers.
    return np.random.default_rng(0).uniform(0.5, 1, shape).astype("float32")


def tensors(shapes, dtype="float32"):
    return [keras.ops.copy(keras.ops.cast(_values(shape), dtype)) for shape in shapes]


def step_of(library, spec, shapes, gradients=None, xla=False, dtype="float32", groups=0, **extra):
    name, options = spec
    modifier = extra.pop("modifier", None)
    optimizer = getattr(library, name)(1e-3, **options, **extra)
    optimizer = getattr(library, modifier)(optimizer) if modifier else optimizer
    weights = [keras.Variable(tensor, dtype=dtype) for tensor in tensors(shapes, dtype)]
    for group in range(groups):
        optimizer.add_group(weights[group::groups], rate_multiplier=0.9**group, beta_2=0.99)
    return driver.keras_step(optimizer, weights, gradients or tensors(shapes, dtype), xla)


def makers(case, shapes):
    """For ours and each peer, a function that sets up its step."""
    made = {"ours": lambda: step_of(keras_optim, case.ours, shapes)}
    if case.keras and hasattr(keras.optimizers, case.keras[0]):
        made["Keras"] = lambda: step_of(keras.optimizers, case.keras, shapes)
    return made | driver.native_steps(case, lambda: tensors(shapes))


def _count(shapes):
    return sum(map(math.prod, shapes))


def _floor_setters(shapes):
    """Steps that do little but move memory, with the bytes that each moves for a weight."""
    return {
        ("an addition", 12): driver.copier(tensors([(_count(shapes),)])[0]),
        ("our Momentum", 20): step_of(keras_optim, CASES["Momentum"].ours, shapes),
    }


def _bandwidth(times, shapes, needed=None):
    """The most bytes a second that a contender moved. A peer moves at least what `needed` says."""
    moved = {who: who[1] if isinstance(who, tuple) else needed for who in times}
    return max(moved[who] * _count(shapes) / times[who] for who in times if moved[who])


def _against_peers(cases, shapes, rounds, burst, has_floor=False):
    rows, unfused, setters = [], [], _floor_setters(shapes) if has_floor else {}
    for name, case in cases.items():
        steps = {label: make() for label, make in makers(case, shapes).items()}
        times = race(steps | setters, rounds, burst)
        ours, peer = times["ours"], min(steps.keys() - {"ours"}, key=times.get, default=None)
        if peer and not {"raw kernel", "torch fused"} & steps.keys():
            unfused.append(ours / times[peer])
        row = [name, milliseconds(ours), ratio(ours, times["Keras"]) if "Keras" in times else ""]
        row += [ratio(ours, times[peer]), peer] if peer else ["", ""]
        if has_floor:
            floor = 4 * case.streams * _count(shapes) / _bandwidth(times, shapes, 4 * case.streams)
            row.append(ratio(ours, floor) if floor else "")
        rows.append(row)
    header = ["optimizer", "ours", "÷ Keras", "÷ fastest peer", "fastest peer", "÷ floor"]
    if has_floor and unfused:
        mean = ratio(statistics.geometric_mean(unfused), 1)
        rows.append(["those with no fused peer", "", "", mean, "geometric mean", ""])
    table(
        f"{ON}: a step on {_count(shapes):,} weights in {len(shapes)} tensors",
        header[: len(rows[0])],
        rows,
    )


def large(names):
    _against_peers(
        {n: CASES[n] for n in names if n in CASES}, SHAPES["large"], 7, 1, has_floor=True
    )


def small(names):
    _against_peers({n: CASES[n] for n in names if n in CASES}, SHAPES["small"], 10, 4)


def matrices(names):
    """A turn is ten steps, so that it holds one of SOAP's new bases."""
    rows = []
    for name in filter(MATRIX_CASES.__contains__, names):
        steps = {label: make() for label, make in makers(MATRIX_CASES[name], MATRIX_SHAPES).items()}
        times = race(
            {k: lambda step=step: [step() for _ in range(10)] for k, step in steps.items()}, 2
        )
        peer = min(steps.keys() - {"ours"}, key=times.get, default=None)
        rows.append(
            [
                name,
                milliseconds(times["ours"] / 10),
                *([ratio(times["ours"], times[peer]), peer] if peer else ["", ""]),
            ]
        )
    header = ["optimizer", "ours", "÷ fastest peer", "fastest peer"]
    table(f"{ON}: a step on {_count(MATRIX_SHAPES):,} weights", header, rows)


#: Adam's arguments for each feature, and the bytes that a step must move for each weight.
FEATURES = {
    "none": ({}, 28),
    "weight_decay": ({"weight_decay": 0.01}, 28),
    "use_ema": ({"use_ema": True}, 36),
    "accumulation over 2, a batch": ({"gradient_accumulation_steps": 2}, (12 + 36) / 2),
    "bfloat16 weights": ({"dtype": "bfloat16"}, 30),
    "global_clipnorm": ({"global_clipnorm": 1.0}, 32),
    "clipnorm": ({"clipnorm": 1.0}, 32),
    "skip_nonfinite": ({"skip_nonfinite": True}, 32),
    "global_clipnorm and skip_spikes": ({"global_clipnorm": 1.0, "skip_spikes": 10.0}, 32),
    "Cautious": ({"modifier": "Cautious"}, 28),
    "Centralized": ({"modifier": "Centralized"}, 32),
    "Lookahead": ({"modifier": "Lookahead"}, 28 + 8 / 6),
    "SWA": ({"modifier": "SWA"}, 28 + 8 / 10),
    "50 groups": ({"groups": 50}, 28),
    "bfloat16 state": ({"state_dtype": "bfloat16"}, 20),
    "int8 state": ({"state_dtype": "int8"}, 16.25),
}


def features(_names):
    rows = {name: [name] for name in FEATURES}
    for size, shapes in SHAPES.items():
        setters = _floor_setters(shapes) if size == "large" else {}
        plain = step_of(keras_optim, CASES["Adam"].ours, shapes)
        for name, (arguments, needed) in FEATURES.items():
            step = step_of(keras_optim, CASES["Adam"].ours, shapes, **arguments)
            contenders = {"plain": plain, "ours": step, **setters}
            times = race(
                {k: lambda f=f: (f(), f()) for k, f in contenders.items()}, 5 if setters else 20
            )
            rows[name].append(ratio(times["ours"], times["plain"]))
            if setters:
                floor = needed * _count(shapes) / _bandwidth(times, shapes)
                rows[name].append(ratio(times["ours"], floor))
    header = ["feature", "large ÷ plain", "large ÷ floor", "small ÷ plain"]
    table(f"{ON}: Adam with one feature", header, list(rows.values()))


_FIRST_CALL = """
import keras, keras_optim
from benchmarks import steps, timing
steps.step_of(keras.optimizers, ("SGD", dict()), [(2,)])()  # Starts the backend.
print(timing.seconds(lambda: steps.step_of({}, ("Adam", dict()), steps.SHAPES["small"])()))
"""


def first_call(_names):
    """From creating the optimizer to the end of its first step, in a new process."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
        times = [
            float(
                subprocess.run(
                    [sys.executable, "-c", _FIRST_CALL.format(library)],
                    env=environment,
                    check=True,
                    capture_output=True,
                ).stdout
            )
            for library in ("keras_optim", "keras_optim", "keras.optimizers")
        ]
    header = ["ours, first ever", "ours, with Numba's cache", "Keras"]
    table(f"{ON}: Adam's first step on 300 tensors", header, [[f"{each:.1f} s" for each in times]])


def sparse(_names):
    indices = np.random.default_rng(0).choice(EMBEDDING[0], TOUCHED_ROWS).astype("int32")
    [values] = tensors([(TOUCHED_ROWS, EMBEDDING[1])])
    gradient = driver.sparse_rows(keras.ops.convert_to_tensor(indices), values, EMBEDDING)
    rows, lazy = [], {"lazy": True}
    for spec in [("SGD", {}), ("Adagrad", {}), ("RMSprop", lazy), ("Adam", lazy)]:
        times = race(
            {
                "sparse": step_of(keras_optim, spec, [EMBEDDING], [gradient]),
                "dense": step_of(keras_optim, spec, [EMBEDDING]),
            },
            rounds=9,
            burst=5,
        )
        name = spec[0] + (", lazy" if spec[1] else "")
        rows.append([name, milliseconds(times["sparse"]), ratio(times["dense"], times["sparse"])])
    table(
        f"{ON}: 1,000 rows of a 1,000,000 × 64 embedding",
        ["optimizer", "ours", "dense ÷ sparse"],
        rows,
    )
