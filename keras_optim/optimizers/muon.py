import math
import re

from keras_optim.backends.base import Variable, path_of
from keras_optim.core.matrix_optimizer import MatrixOptimizer
from keras_optim.optimizers.adam import adam_change, corrections
from keras_optim.rules import ops, options
from keras_optim.rules.epsilon import beside_root
from keras_optim.rules.rule import Scalars, Slots, Step, Tensor, Update, Weight
from keras_optim.state.matrices import is_embedding


class Muon(MatrixOptimizer):
    """Steps along each matrix's momentum, with its singular values brought near 1 (Jordan, 2024).

        M ← μ·M + (1−μ)·g                        slot `velocity`, μ = `momentum`
        X = U / (‖U‖ + ε)                        U = μ·M + (1−μ)·g with `nesterov`, else M
        X ← a·X + (b·A + c·A²)·X, A = X·Xᵀ       `ns_steps` times; `muon_a`, `muon_b`, `muon_c`
        w ← (1 − η·λ)·w − η·s·X                  s = `rms_rate`·√max(inputs, outputs)

    With that `s`, AdamW's rates carry over. `rms_rate=None` makes it 1. The iteration runs in
    `ns_dtype`, which by default is float16 on an accelerator and the weight's precision on a CPU.

    Embeddings, biases, gains and the weights whose paths match `exclude_layers` take AdamW, with
    the `adam_` options, at `adam_lr_ratio` times the rate. `bias_correction` applies to them.
    """

    decays_itself = True
    positional = ("adam_beta_1", "adam_beta_2", "adam_weight_decay", "epsilon", "weight_decay")

    weight_decay = options.number(optional=True, default=0.004)
    weight_decay_mode = options.choice("decoupled")
    momentum = options.decay_rate(default=0.95)
    nesterov = options.flag(default=True)
    ns_steps = options.count(default=5)
    ns_dtype = options.choice(None, "float16", "bfloat16", "float32")
    muon_a = options.constant(default=3.4445, above=-math.inf)
    muon_b = options.constant(default=-4.7750, above=-math.inf)
    muon_c = options.constant(default=2.0315, above=-math.inf)
    rms_rate = options.number(optional=True, default=0.2, above=0.0)
    exclude_embeddings = options.flag(default=True)
    exclude_layers = options.patterns()
    adam_beta_1 = options.decay_rate(default=0.9)
    adam_beta_2 = options.decay_rate(default=0.999)
    adam_weight_decay = options.number(optional=True, default=0.004)
    adam_lr_ratio = options.number(default=1.0)
    epsilon = options.number(default=1e-8)
    epsilon_placement = options.choice("outside", "inside", "uncorrected")
    bias_correction = options.correction()

    shaping_options = ("input_axes", "exclude_embeddings", "exclude_layers")

    def takes_as_matrix(self, weight: Variable) -> bool:
        is_named = any(re.search(each, path_of(weight)) for each in self.exclude_layers or ())
        return not (is_named or (self.exclude_embeddings and is_embedding(weight)))

    def slots_for(self, weight: Weight) -> dict[str, float]:
        return {"velocity": 0.0} if weight.matrix else {"first_moment": 0.0, "second_moment": 0.0}

    def prepare(self, step: Step) -> Scalars:
        return corrections(step, step.adam_beta_1, step.adam_beta_2, step.count)

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        if step.matrix is None:
            return self._adamw(gradient, slots, step)
        velocity = ops.average(slots["velocity"], gradient, step.momentum)
        ahead = ops.average(velocity, gradient, step.momentum) if self.nesterov else velocity
        direction = step.matrix.unfold(self._orthogonalised(step.matrix.fold(ahead), step))
        side = max(step.matrix.shape[-2:])
        scale = ops.where(step.rms_rate > 0, step.rms_rate * math.sqrt(side), 1.0)
        change = -step.learning_rate * scale * direction - step.shrinkage * step.weight
        return Update(change, velocity=velocity)

    def _orthogonalised(self, x: Tensor, step: Step) -> Tensor:
        norm = ops.norm(x) if x.ndim == 2 else ops.sqrt(ops.sum(x * x, (-2, -1)))
        # The iteration diverges if squares that round to 0 have made the norm too small.
        epsilon = ops.maximum(step.epsilon, beside_root(0.0) * math.sqrt(math.prod(x.shape[-2:])))
        wide = x.compute_dtype
        halves = step.on_accelerator and wide == "float32"
        x = ops.cast(x / (norm + epsilon), self.ns_dtype or ("float16" if halves else wide))
        short, long = sorted(x.shape[-2:])
        # Iterating on the small Gram matrix saves large matmuls. Rounding errors grow with the
        # number of such steps in a row, most of all at the start.
        left, at_once = self.ns_steps, 2
        while left:
            count = min(left, at_once) if long > 1.5 * short else 1
            x, left, at_once = self._iterated(x, count), left - count, 3
        return ops.cast(x, wide)

    def _iterated(self, x: Tensor, count: int) -> Tensor:
        """`count` Newton–Schulz steps: `P = a·I + b·A + c·A²`, `X ← P·X`, `A ← P·A·P`."""
        a, is_wide = self.muon_a, x.shape[-2] <= x.shape[-1]
        gram = x @ x.T if is_wide else x.T @ x
        # `part` is P without its a·I.
        part = ops.matmul_add(gram, gram, gram, self.muon_c, self.muon_b)
        if count == 1:
            return ops.matmul_add(*((part, x) if is_wide else (x, part)), x, beta=a)
        product = part + a * ops.identity(gram)
        for _ in range(count - 1):
            half = ops.matmul_add(gram, part, gram, beta=a)
            gram = ops.matmul_add(part, half, half, beta=a)
            part = ops.matmul_add(gram, gram, gram, self.muon_c, self.muon_b)
            product = ops.matmul_add(product, part, product, beta=a)
        return product @ x if is_wide else x @ product

    def _adamw(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        m = ops.average(slots["first_moment"], gradient, step.adam_beta_1)
        v = ops.average(slots["second_moment"], gradient * gradient, step.adam_beta_2)
        rate = step.learning_rate * step.adam_lr_ratio
        change = adam_change(rate, m, v, step, self.epsilon_placement)
        shrinkage = step.learning_rate * step.adam_weight_decay
        return Update(change - shrinkage * step.weight, first_moment=m, second_moment=v)
