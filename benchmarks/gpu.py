"""Steps on a GPU, at the sizes of real models, beside Keras and whichever peers are installed."""

import gc
import importlib.util
import math
import statistics

import keras

import keras_optim
from benchmarks.cases import GPU_SHAPES
from benchmarks.steps import ON, driver
from benchmarks.timing import seconds, table
from keras_optim.backends.active import backend

_CLIPPED, _INT8 = {"global_clipnorm": 1.0}, {"state_dtype": "int8"}
#: Our class, its options, and the weights' dtype and shapes. `driver.GPU_PEERS` has the same keys.
ROWS = {
    "AdamW": ("AdamW", {}),
    "AdamW, `global_clipnorm`": ("AdamW", _CLIPPED),
    "AdamW, int8 state": ("AdamW", _INT8),
    "AdamW, bfloat16 weights": ("AdamW", {}, "bfloat16"),
    "AdamW, bfloat16 weights, int8 state": ("AdamW", _INT8, "bfloat16"),
    **{name: (name, {}) for name in ("Momentum", "RMSprop", "Nadam", "Lion", "Lamb", "Prodigy")},
    **{name: (name, {}) for name in ("ScheduleFreeAdamW", "Adafactor", "Muon", "SOAP")},
    "AdamW, `skip_nonfinite`": ("AdamW", {"skip_nonfinite": True}),
    "Lookahead(AdamW)": ("AdamW", {"modifier": "Lookahead"}),
    "AdamW, ResNet-50": ("AdamW", {}, "float32", "ResNet-50"),
    "AdamW, 1.3 billion": ("AdamW", {}, "float32", "1.3 billion"),
    "AdamW, 1.3 billion, int8 state": ("AdamW", _INT8, "float32", "1.3 billion"),
}
_BURST = 10  # Holds one of SOAP's new bases.


def _keras_step(library, name, options, dtype, shapes):
    tensors = driver.random_tensors(shapes, dtype)
    # The first matrices are a transformer's embeddings, which Muon leaves to AdamW.
    weights = [
        keras.Variable(each, dtype=dtype, name="embeddings" if index < 2 else "w")
        for index, each in enumerate(tensors)
    ]
    optimizer = getattr(library, name)(**{k: v for k, v in options.items() if k != "modifier"})
    if "modifier" in options:
        optimizer = getattr(library, options["modifier"])(optimizer)
    return driver.queued_keras_step(optimizer, weights, driver.random_tensors(shapes, dtype))


def _measure(make):
    """In seconds: the first step, a later one and the host's share of it. And scratch bytes."""
    step, scratch = make()

    def burst(count):
        host = seconds(lambda: [step() for _ in range(count)])
        return (host + seconds(lambda: driver.wait(step))) / count, host / count

    first, second = burst(1)[0], burst(1)[0]
    turns = [burst(_BURST) for _ in range(6 if second < 0.03 else 2)][1:]
    return first, *(statistics.median(each) for each in zip(*turns, strict=True)), scratch()


def _row(label, name, options, dtype="float32", model="GPT-2 small"):
    shapes = GPU_SHAPES[model]
    makers = {"ours": lambda: _keras_step(keras_optim, name, options, dtype, shapes)}
    if hasattr(keras.optimizers, name) and options in ({}, _CLIPPED) and model != "1.3 billion":
        makers["Keras"] = lambda: _keras_step(keras.optimizers, name, options, dtype, shapes)
    peer, make_peer = driver.GPU_PEERS.get(label, (None, None))
    if peer and importlib.util.find_spec(peer.partition(".")[0]):
        makers[peer] = lambda: make_peer(shapes, dtype)
    measured = {}
    for who, make in makers.items():
        measured[who] = _measure(make)
        gc.collect()
    return measured.get("ours"), measured.get("Keras"), measured.get(peer), peer


def _rows(labels):
    ratios = []
    for label in labels:
        ours, theirs, peer, peer_name = _row(label, *ROWS[label])
        times = [f"{each[1] * 1e3:.3g}" if each else "" for each in (ours, theirs, peer)]
        ratios += [ours[1] / peer[1]] if peer else []
        row = [label, *times, f"{ratios[-1]:.2f}" if peer else "", f"`{peer_name}`" if peer else ""]
        row += [f"{ours[2] * 1e3:.2f}", str(math.ceil(ours[3] / 1e6))]
        yield row + [f"{each[0]:.1f}" if each else "" for each in (ours, theirs)]
    if ratios:
        yield ["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}", *[""] * 5]


def gpu(names):
    if not hasattr(driver, "GPU_PEERS"):
        print("\nThe GPU benchmark is for PyTorch and JAX.")
        return
    labels = [label for label in driver.GPU_ROWS or ROWS if ROWS[label][0] in names]
    header = ["step", "ours, ms", "Keras, ms", "peer, ms", "ours ÷ peer", "peer"]
    header += ["our host time, ms", "our scratch, MB", "our first step, s", "Keras' first step, s"]
    table(
        f"{ON}, {backend.device_name()}: a step on GPT-2 small's weights, unless stated",
        header,
        _rows(labels),
    )
