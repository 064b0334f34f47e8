"""The algorithms and the step around them in float64 NumPy, straight from their formulas.

Nothing here reads an optimizer: the defaults are the manual's, written out again.
"""

import copy
import types

import numpy as np


def _denominator(o, s, correction=1.0):
    if o.epsilon_placement == "inside":
        return np.sqrt(s / correction + o.epsilon)
    if o.epsilon_placement == "uncorrected":
        return (np.sqrt(s) + o.epsilon) / np.sqrt(correction)
    return np.sqrt(s / correction) + o.epsilon


def _average(s, name, new, beta):
    s[name] = beta * s.get(name, 0.0) + (1 - beta) * new
    return s[name]


def _corrections(o, t):
    first = 1 - o.beta_1**t if o.bias_correction in ("both", "first") else 1.0
    return first, 1 - o.beta_2**t if o.bias_correction in ("both", "second") else 1.0


def sgd(o, s, g, rate, t):
    if not o.momentum:
        return -rate * g
    rho, nesterov = o.momentum, getattr(o, "nesterov", False)
    if o.learning_rate_placement == "inside":
        v = s["velocity"] = rho * s.get("velocity", 0.0) - rate * g
        return rho * v - rate * g if nesterov else v
    v = s["velocity"] = rho * s.get("velocity", 0.0) + g
    return -rate * (g + rho * v if nesterov else v)


def lars(o, s, g, rate, t):
    norms = np.sqrt(np.sum(s.weight**2)), np.sqrt(np.sum(g**2))
    return sgd(o, s, g * o.trust_coefficient * norms[0] / norms[1] if all(norms) else g, rate, t)


def adagrad(o, s, g, rate, t):
    s["accumulator"] = s.get("accumulator", o.initial_accumulator_value) + g**2
    return -rate * g / _denominator(o, s["accumulator"])


def rmsprop(o, s, g, rate, t):
    v = _average(s, "second_moment", g**2, o.rho)
    if o.centered:
        v = np.maximum(v - _average(s, "first_moment", g, o.rho) ** 2, 0)
    return sgd(o, s, g / _denominator(o, v), rate, t)


def adam(o, s, g, rate, t):
    m, v = _average(s, "first_moment", g, o.beta_1), _average(s, "second_moment", g**2, o.beta_2)
    if getattr(o, "amsgrad", False):
        v = s["max_second_moment"] = np.maximum(s.get("max_second_moment", 0.0), v)
    c1, c2 = _corrections(o, t)
    return -rate * (m / c1) / _denominator(o, v, c2)


def adamax(o, s, g, rate, t):
    inside = o.epsilon if o.epsilon_placement == "inside" else 0.0
    m = _average(s, "first_moment", g, o.beta_1)
    u = s["infinity_norm"] = np.maximum(o.beta_2 * s.get("infinity_norm", 0.0), abs(g) + inside)
    return -rate * (m / _corrections(o, t)[0]) / (u + (o.epsilon - inside))


def nadam(o, s, g, rate, t):
    steps = np.arange(1, t + 2)
    mu = np.full(t + 1, o.beta_1)
    if o.momentum_decay is not None:
        mu *= 1 - 0.5 * 0.96 ** (steps * o.momentum_decay)
    bias = 1 - np.cumprod(mu) if o.bias_correction in ("both", "first") else np.ones(t + 1)
    m, v = _average(s, "first_moment", g, o.beta_1), _average(s, "second_moment", g**2, o.beta_2)
    ahead = mu[-1] * m / bias[-1] + (1 - mu[-2]) * g / bias[-2]
    return -rate * ahead / _denominator(o, v, _corrections(o, t)[1])


def radam(o, s, g, rate, t):
    m, v = _average(s, "first_moment", g, o.beta_1), _average(s, "second_moment", g**2, o.beta_2)
    m, limit = m / (1 - o.beta_1**t), 2 / (1 - o.beta_2) - 1
    rho = limit - 2 * t * o.beta_2**t / (1 - o.beta_2**t)
    if rho <= o.threshold:
        return -rate * m
    r = np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return -rate * r * m / _denominator(o, v, 1 - o.beta_2**t)


def adabelief(o, s, g, rate, t):
    m = _average(s, "first_moment", g, o.beta_1)
    v = s["second_moment"] = _average(s, "second_moment", (g - m) ** 2, o.beta_2) + o.epsilon
    c1, c2 = _corrections(o, t)
    return -rate * (m / c1) / _denominator(o, v, c2)


def yogi(o, s, g, rate, t):
    m = _average(s, "first_moment", g, o.beta_1)
    v = s.get("second_moment", o.initial_accumulator_value)
    v = s["second_moment"] = v - (1 - o.beta_2) * np.sign(v - g**2) * g**2
    c1, c2 = _corrections(o, t)
    return -rate * (m / c1) / _denominator(o, v, c2)


def ademamix(o, s, g, rate, t):
    alpha, beta_3 = o.alpha, o.beta_3
    if o.warmup_steps and t < o.warmup_steps:
        part, start, end = t / o.warmup_steps, np.log(o.beta_1), np.log(o.beta_3)
        alpha, beta_3 = part * alpha, np.exp(start * end / ((1 - part) * end + part * start))
    m, v = _average(s, "first_moment", g, o.beta_1), _average(s, "second_moment", g**2, o.beta_2)
    c1, c2 = _corrections(o, t)
    return -rate * (m / c1 + alpha * _average(s, "slow_moment", g, beta_3)) / _denominator(o, v, c2)


def adadelta(o, s, g, rate, t):
    squares = _average(s, "second_moment", g**2, o.rho)
    delta = g * np.sqrt(s.get("update_moment", 0.0) + o.epsilon) / np.sqrt(squares + o.epsilon)
    _average(s, "update_moment", delta**2, o.rho)
    return -rate * delta


def lion(o, s, g, rate, t):
    blend = o.beta_1 * s.get("first_moment", 0.0) + (1 - o.beta_1) * g
    _average(s, "first_moment", g, o.beta_2)
    return -rate * np.sign(blend)


def _decayed(o, s, rate):
    s.decay = -rate * (o.weight_decay or 0.0) * s.weight * (o.weight_decay_mode == "decoupled")
    return s.decay


def muon(o, s, g, rate, t):
    if g.ndim != 2:
        betas = {"beta_1": o.adam_beta_1, "beta_2": o.adam_beta_2}
        change = adam(types.SimpleNamespace(**vars(o), **betas), s, g, rate * o.adam_lr_ratio, t)
        s.decay = -rate * (o.adam_weight_decay or 0.0) * s.weight
        return change + s.decay
    u = _average(s, "velocity", g, o.momentum)
    u = o.momentum * u + (1 - o.momentum) * g if o.nesterov else u
    left, values, right = np.linalg.svd(u / (np.linalg.norm(u) + o.epsilon), full_matrices=False)
    for _ in range(o.ns_steps):  # The iteration is this polynomial on each singular value.
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    scale = o.rms_rate * np.sqrt(max(g.shape)) if o.rms_rate else 1.0
    return -rate * scale * (left * values) @ right + _decayed(o, s, rate)


def soap(o, s, g, rate, t):
    """Its slots are in a basis whose signs are arbitrary, so they are kept out of `s`."""
    own, is_first = vars(s).setdefault("own", {}), not vars(s)["own"]
    limit = g.ndim == 2 and (o.max_precondition_dim or min(2048, 6 * min(g.shape)))
    sides = [axis for axis in range(2) if limit and g.shape[axis] <= limit]

    def rotate(x, back=False):
        for axis in sides:
            basis = own[f"basis {axis}"]
            x = np.moveaxis(np.tensordot(basis if back else basis.T, x, (1, axis)), 0, axis)
        return x

    change = 0 * g
    if not is_first:
        change = rotate(adam(o, own, rotate(g), rate, max(t - 1, 1)), back=True)
        if o.weight_decay_mode == "decoupled":
            s.decay = -rate * (o.weight_decay or 0.0) * (s.weight + change)
            change = change + s.decay
    is_due = not is_first and (t - 1) % o.precondition_frequency == 0
    m = rotate(own["first_moment"], back=True) if is_due else None
    for axis in sides:
        covariance = _average(own, f"covariance {axis}", g.T @ g if axis else g @ g.T, o.beta_2)
        if is_first:
            own[f"basis {axis}"] = np.linalg.eigh(covariance)[1][:, ::-1]
        elif is_due:
            basis = own[f"basis {axis}"]
            order = np.argsort(-np.diag(basis.T @ covariance @ basis))
            own["second_moment"] = np.take(own["second_moment"], order, axis)
            own[f"basis {axis}"] = np.linalg.qr(covariance @ basis[:, order])[0]
    own |= {"first_moment": rotate(m)} if is_due else {"has_begun": True}
    return change


def schedulefreeadamw(o, s, g, rate, t):
    x, z = vars(s).setdefault("x", s.weight), s.get("fast_weight", s.weight)
    v = _average(s, "second_moment", g**2, o.beta_2)
    v = v / (1 - o.beta_2**t) if o.bias_correction != "none" else v
    rates = [o.rate_at(k) * min(1, (k + 1) / max(o.warmup_steps, 1)) for k in range(t)]
    shares = np.maximum.accumulate(rates) ** 2
    z = s["fast_weight"] = z - rates[-1] * g / (np.sqrt(v) + o.epsilon) + _decayed(o, s, rates[-1])
    if o.moves_weights:  # `y` may have been replaced since.
        x = (s.weight - (1 - o.beta_1) * vars(s).get("z", s.weight)) / o.beta_1
    s.x, s.z = x + shares[-1] / shares.sum() * (z - x), z
    s.decay = s.decay * (1 - o.beta_1 + o.beta_1 * shares[-1] / shares.sum())
    return o.beta_1 * s.x + (1 - o.beta_1) * z - s.weight


def adafactor(o, s, g, rate, t):
    q, beta = g**2 + o.epsilon_1, 1 - t**o.beta_2_decay
    if g.ndim == 2:
        rows = _average(s, "row_moment", q.mean(1, keepdims=True), beta)
        v = rows * _average(s, "column_moment", q.mean(0, keepdims=True), beta) / rows.mean()
    else:
        v = _average(s, "second_moment", q, beta)
    u = g / np.sqrt(v)
    u = u / max(1, np.sqrt(np.mean(u**2)) / o.clip_threshold)
    rate = min(rate, t**-0.5) if o.relative_step else rate
    return -rate * max(o.epsilon_2, np.sqrt(np.mean(s.weight**2))) * u


def ftrl(o, s, g, rate, t):
    old, p = s.get("accumulator", o.initial_accumulator_value), -o.learning_rate_power
    new = s["accumulator"] = old + g**2
    g = g + 2 * o.l2_shrinkage_regularization_strength * s.weight
    z = s["linear"] = s.get("linear", 0.0) + g - (new**p - old**p) / rate * s.weight
    shrunk = np.sign(z) * np.maximum(abs(z) - o.l1_regularization_strength, 0)
    return -shrunk / ((o.beta + new**p) / rate + 2 * o.l2_regularization_strength) - s.weight


def _prodigy_all(o, shared, slots, gradients, rate, t):
    """The one algorithm that needs every gradient at once."""
    d, beta_3 = shared.setdefault("d", o.initial_distance), o.beta_3 or o.beta_2**0.5
    c1, c2 = _corrections(o, t)
    gamma = shared["gamma"] = d * rate * np.sqrt(c2) / c1
    shared["N"], size = beta_3 * shared.get("N", 0.0), 0.0
    for index, g in gradients.items():
        s, weighted = slots[index], d / o.initial_distance * gamma * g
        _average(s, "first_moment", d * g, o.beta_1)
        _average(s, "second_moment", (d * g) ** 2, o.beta_2)
        traced = d / o.initial_distance * d * g if o.safeguard_warmup else weighted
        s["gradient_trace"] = beta_3 * s.get("gradient_trace", 0.0) + traced
        shared["N"] += np.sum(weighted * (s.setdefault("initial_weight", s.weight) - s.weight))
        size += np.sum(abs(s["gradient_trace"]))
    shared["d"] = max(d, shared["N"] / size) if size else d


def prodigy(o, s, g, rate, t):
    gamma, d = o.shared["gamma"], o.shared["d"]
    step = s["first_moment"] / (np.sqrt(s["second_moment"]) + d * o.epsilon)
    return -gamma * step + _decayed(o, s, gamma)


momentum = nesterov = sgd
adamw = lamb = adam

_SHARED = {
    **dict.fromkeys(("weight_decay", "clipnorm", "global_clipnorm", "clipvalue")),
    **dict.fromkeys(("loss_scale_factor", "gradient_accumulation_steps")),
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "weight_decay_mode": "decoupled",
    "learning_rate_placement": "inside",
    "epsilon": 1e-8,
    "epsilon_placement": "outside",
    "bias_correction": "both",
    "sync_period": 6,
    "slow_step_size": 0.5,
    "start_averaging": 0,
    "average_period": 10,
}
_BETAS = {"beta_1": 0.9, "beta_2": 0.999}
DEFAULTS = {
    "sgd": {"momentum": 0.0},
    "momentum": {"momentum": 0.9},
    "nesterov": {"momentum": 0.9, "nesterov": True},
    "lars": {"momentum": 0.9, "trust_coefficient": 0.001, "weight_decay_mode": "l2"},
    "adagrad": {"initial_accumulator_value": 0.0, "epsilon": 1e-7},
    "rmsprop": {"rho": 0.9, "momentum": 0.0, "centered": False, "epsilon": 1e-7},
    "adadelta": {"rho": 0.95, "epsilon": 1e-6},
    "lion": {"beta_1": 0.9, "beta_2": 0.99},
    **dict.fromkeys(("adam", "adamax", "adabelief"), _BETAS),
    "adamw": {**_BETAS, "weight_decay": 0.004},
    "nadam": {**_BETAS, "momentum_decay": 0.004},
    "radam": {**_BETAS, "threshold": 4.0},
    "yogi": {**_BETAS, "epsilon": 1e-3, "initial_accumulator_value": 0.0},
    "lamb": {**_BETAS, "epsilon": 1e-6, "weight_decay_mode": "update"},
    "ademamix": {**_BETAS, "beta_3": 0.9999, "alpha": 5.0, "warmup_steps": None},
    "muon": {
        "momentum": 0.95,
        "nesterov": True,
        "ns_steps": 5,
        "rms_rate": 0.2,
        "adam_beta_1": 0.9,
        "adam_beta_2": 0.999,
        "adam_lr_ratio": 1.0,
        "weight_decay": 0.004,
        "adam_weight_decay": 0.004,
    },
    "soap": {
        "beta_1": 0.95,
        "beta_2": 0.95,
        "epsilon_placement": "uncorrected",
        "precondition_frequency": 10,
        "max_precondition_dim": None,
    },
    "schedulefreeadamw": {**_BETAS, "warmup_steps": 0},
    "adafactor": {
        "beta_2_decay": -0.8,
        "epsilon_1": 1e-30,
        "epsilon_2": 1e-3,
        "clip_threshold": 1.0,
        "relative_step": True,
    },
    "prodigy": {
        **_BETAS,
        "beta_3": None,
        "initial_distance": 1e-6,
        "bias_correction": "none",
        "safeguard_warmup": False,
    },
    "ftrl": {
        "learning_rate_power": -0.5,
        "initial_accumulator_value": 0.1,
        "beta": 0.0,
        **{f"{name}_regularization_strength": 0.0 for name in ("l1", "l2", "l2_shrinkage")},
    },
}
_DECAY_THEMSELVES = ("muon", "soap", "schedulefreeadamw", "prodigy")


class Slots(dict):
    """One weight's slots. Its attribute `weight` is the weight, after any decoupled decay."""

    snapshots = ()


class Reference:
    """`rate` is a number, or maps finished updates to the learning rate.

    `name` may start with modifiers, as in "lookahead+adam".
    """

    def __init__(self, name, options, weights, rate):
        *self.modifiers, name = name.split("+")
        self.algorithm = name
        self.rate = rate if callable(rate) else lambda _: rate
        o = self.options = types.SimpleNamespace(**_SHARED | DEFAULTS[name] | options)
        o.bias_correction = {True: "both", False: "none"}.get(o.bias_correction, o.bias_correction)
        o.rate_at, o.shared = self.rate, {}
        o.moves_weights = self.modifiers or (o.use_ema and o.ema_overwrite_frequency)
        self.weights = [np.array(weight, "float64") for weight in weights]
        self.averages = copy.deepcopy(self.weights)
        self.slots = [Slots() for _ in weights]
        self.updates = 0
        self._batches = []

    def assign(self, index, value):
        """Something else replaces a weight, so whatever was measured from it starts again."""
        self.weights[index], slots = np.array(value, "float64"), self.slots[index]
        for name in ("fast_weight", "initial_weight", "slow_weight"):
            slots.pop(name, None)
        for name in ("x", "z"):
            vars(slots).pop(name, None)
        slots.snapshots = [self.weights[index]] * len(slots.snapshots)

    def averaged(self):
        if self.options.use_ema:
            return self.averages
        return [
            np.mean(s.snapshots, 0) if s.snapshots else getattr(s, "x", w)
            for s, w in zip(self.slots, self.weights, strict=True)
        ]

    def apply(self, gradients):
        o = self.options
        self._batches.append(gradients)
        if len(self._batches) < (o.gradient_accumulation_steps or 1):
            return
        scale = len(self._batches) * (o.loss_scale_factor or 1)
        means = {}
        for index, parts in enumerate(zip(*self._batches, strict=True)):
            if given := [np.array(part, "float64") for part in parts if part is not None]:
                means[index] = sum(given) / scale
        self._batches = []
        rate = self.rate(self.updates)
        self.updates += 1
        gradients = self._clipped(means)
        for index, slots in enumerate(self.slots):
            slots.weight = self.weights[index]
            if o.weight_decay_mode == "l2" and index in gradients:
                gradients[index] = gradients[index] + (o.weight_decay or 0.0) * slots.weight
        if self.algorithm == "prodigy":
            centred = {i: self._centred(g, self.modifiers) for i, g in gradients.items()}
            _prodigy_all(o, o.shared, self.slots, centred, rate, self.updates)
        for index, gradient in gradients.items():
            self._update(index, gradient, rate)
        if o.use_ema:
            keep = o.ema_momentum if self.updates > 1 else 0.0
            pairs = zip(self.averages, self.weights, strict=True)
            self.averages = [keep * old + (1 - keep) * new for old, new in pairs]
            if o.ema_overwrite_frequency and self.updates % o.ema_overwrite_frequency == 0:
                self.weights = copy.deepcopy(self.averages)

    def _clipped(self, gradients):
        o = self.options
        if o.clipvalue:
            return {i: np.clip(g, -o.clipvalue, o.clipvalue) for i, g in gradients.items()}
        norms = {i: np.sqrt(np.sum(g**2)) for i, g in gradients.items()}
        if o.global_clipnorm:
            norms = dict.fromkeys(norms, np.linalg.norm(list(norms.values())))
        limit = o.clipnorm or o.global_clipnorm
        return {i: g * limit / max(norms[i], limit) if limit else g for i, g in gradients.items()}

    @staticmethod
    def _centred(g, modifiers):
        return g - g.mean(0) if "centralized" in modifiers and g.ndim == 2 else g

    def _update(self, index, gradient, rate):
        o, s, t = self.options, self.slots[index], self.updates
        slow = s.get("slow_weight", self.weights[index])
        w, change = self._change(index, self._centred(gradient, self.modifiers), rate)
        for depth, modifier in reversed(list(enumerate(self.modifiers))):
            if modifier == "cautious":
                mask = change * self._centred(gradient, self.modifiers[:depth]) < 0
                change = change * mask / max(mask.mean(), 1e-3)
            elif modifier == "lookahead":
                if t % o.sync_period == 0:
                    slow = slow + o.slow_step_size * (w + change - slow)
                    change = slow - w
                s["slow_weight"] = slow
        self.weights[index] = w + change
        since = t - o.start_averaging
        if "swa" in self.modifiers and since > 0 and since % o.average_period == 0:
            s.snapshots = [*s.snapshots, self.weights[index]]

    def _change(self, index, gradient, rate):
        """The weight after decoupled decay, and the change to add to that."""
        o, w = self.options, self.weights[index]
        self.slots[index].decay = 0.0
        decay = o.weight_decay or 0.0
        if o.weight_decay_mode == "decoupled" and self.algorithm not in _DECAY_THEMSELVES:
            w = self.slots[index].weight = w * (1 - rate * decay)
        change = globals()[self.algorithm](o, self.slots[index], gradient, rate, self.updates)
        if o.weight_decay_mode == "update":
            change = change - rate * decay * w
        if self.algorithm == "lamb" and np.any(w) and np.any(change):
            change = change * rate * np.sqrt(np.sum(w**2) / np.sum(change**2))
        return w + self.slots[index].decay, change - self.slots[index].decay
