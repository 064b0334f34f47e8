"""Decides whether `skip_nonfinite` or `skip_spikes` skips an update. It is traced into a graph."""

import math
from typing import Any

from keras_optim.rules import ops
from keras_optim.rules.node import Node, measured
from keras_optim.state.state import GUARD

#: After this many skipped spikes in a row, assume that the gradients have grown permanently.
MOST_SPIKES_IN_A_ROW = 8
#: The usual norm is a moving average over about ten accepted updates.
_NORM_DECAY = ops.Decay(0.9, 0.1)


def decide(norm: Node, factor: Any, spike_limit: Node) -> dict[str, Node]:
    """The next value of each scalar in `GUARD`, the first of which says whether to update.

    The gradient's L2 norm is `norm·factor`. It comes in two parts because the product may overflow.
    """
    _, skipped, in_a_row, usual = (measured(f"guard.{name}") for name in GUARD)
    is_finite, norm = norm < math.inf, ops.minimum(norm * factor, 1e38)
    is_large = is_finite & (spike_limit > 0) & (usual > 0) & (norm > spike_limit * usual)
    is_spike = is_large & (in_a_row < MOST_SPIKES_IN_A_ROW)
    is_accepted = is_finite & ~is_spike
    followed = ops.where(is_large | (usual == 0), norm, ops.average(usual, norm, _NORM_DECAY))
    values = (
        ops.where(is_accepted, 1.0, 0.0),
        ops.where(is_accepted, skipped, skipped + 1),
        ops.where(is_accepted, 0.0, in_a_row + is_spike),
        ops.where(is_accepted, followed, usual),
    )
    return dict(zip(GUARD, values, strict=True))
