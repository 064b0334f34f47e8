"""The algorithms and the step around them in float64 NumPy, straight from their formulas."""

import copy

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


momentum = nesterov = sgd
adamw = lamb = adam


class Reference:
    """Follows an optimizer's config. `rate` maps finished updates to the learning rate."""

    def __init__(self, optimizer, weights, rate=None):
        self.algorithm = type(optimizer).__name__.lower()
        self.options = type("Options", (), optimizer.get_config())
        self.rate = rate or (lambda _: self.options.learning_rate)
        self.weights = [np.array(weight, "float64") for weight in weights]
        self.averages = copy.deepcopy(self.weights)
        self.slots = [{} for _ in weights]
        self.updates = 0
        self._batches = []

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
        for index, gradient in self._clipped(means).items():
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

    def _update(self, index, gradient, rate):
        o, w = self.options, self.weights[index]
        decay = o.weight_decay or 0.0
        if o.weight_decay_mode == "l2":
            gradient = gradient + decay * w
        if o.weight_decay_mode == "decoupled":
            w = w * (1 - rate * decay)
        change = globals()[self.algorithm](o, self.slots[index], gradient, rate, self.updates)
        if o.weight_decay_mode == "update":
            change = change - rate * decay * w
        if self.algorithm == "lamb" and np.any(w) and np.any(change):
            change = change * rate * np.sqrt(np.sum(w**2) / np.sum(change**2))
        self.weights[index] = w + change
