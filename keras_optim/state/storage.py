"""Storage formats for weights and slots: plain, 16-bit with error compensation, and compact.

Each format's `load` and `store` build graph nodes, so decoding and encoding run within the update.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_optim.lowering.arrays import NUMPY
from keras_optim.lowering.program import Program
from keras_optim.rules import node as nodes
from keras_optim.rules import ops
from keras_optim.rules.graph import Graph
from keras_optim.rules.node import Node, apply, cast
from keras_optim.rules.operations import HALVES, Kind, Shape, Type, block_count

#: The setting that seeds stochastic rounding: the update count modulo 2**24, exact in float32.
PHASE, PHASES = "phase", 2**24
_NAN = 0x7FC00000


def working_dtype(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


class Plain:
    """A value that is stored as it is, in one variable. Other formats derive from this.

    `inputs` maps the name of each variable, as used in jobs and checkpoints, to its graph node.
    """

    def __init__(self, name: str, shape: Shape, dtype: str) -> None:
        self.name = name
        self.compute_dtype = working_dtype(dtype)
        self.main = nodes.tensor(name, shape, dtype, self.compute_dtype)
        self.inputs = {name: self.main}

    def _add(self, suffix: str, dtype: str, shape: Shape, kind: Kind = Kind.TENSOR) -> Node:
        name = f"{self.name}.{suffix}"
        self.inputs[name] = nodes.named_input(name, Type(kind, dtype, self.compute_dtype, shape))
        return self.inputs[name]

    def load(self) -> Node:
        return cast(self.main, self.compute_dtype)

    def store(self, value: Node) -> dict[str, Node]:
        return {self.name: cast(value, self.main.dtype)}

    def _noise(self) -> Node:
        """Noise for stochastic rounding, as integers below 2**31.

        Each element's value advances by the golden ratio on every update. That covers the range
        more evenly than random numbers do, and a resumed run gets the same values.
        """
        return (apply("position", self.main) * 0x609FD4D5 + _offset(self.main)) & 0x7FFFFFFF


def _offset(like: Node) -> Node:
    return nodes.lift(nodes.setting(PHASE), like.type, "int32") * 0x4F1BBCDD


def _bits(value: Node) -> Node:
    return nodes.convert("bitcast", value, "int32")


def _from_bits(bits: Node) -> Node:
    return nodes.convert("bitcast", bits, "float32")


class Compensated(Plain):
    """A 16-bit weight plus its rounding error, the *rest*, so that small updates add up."""

    _REST_DTYPE = "float32"
    #: Allows for the rounding of the rest itself.
    _MARGIN = 0.99

    def __init__(self, name: str, shape: Shape, dtype: str) -> None:
        super().__init__(name, shape, dtype)
        self._rest = self._add("rest", self._REST_DTYPE, shape)

    def load(self) -> Node:
        rounded = super().load()
        rest = self._decode(rounded)
        # A valid rest is too small to change the weight. Ignore a larger one, which is left over
        # from before the weight was reassigned.
        tried = nodes.convert("round", rounded + rest * self._MARGIN, self.main.dtype)
        return ops.where(cast(tried, "float32") == rounded, rounded + rest, rounded)

    def store(self, value: Node) -> dict[str, Node]:
        rounded = nodes.convert("round", value, self.main.dtype)
        wide = cast(rounded, "float32")
        return {self.name: rounded, self._rest.detail: self._encode(value - wide, wide)}

    def _decode(self, rounded: Node) -> Node:
        return self._rest

    def _encode(self, rest: Node, rounded: Node) -> Node:
        return rest


class CompensatedInAByte(Compensated):
    """Stores the rounding error as an int8, in 254ths of the gap between two 16-bit numbers."""

    _REST_DTYPE = "int8"

    def _unit(self, rounded: Node) -> Node:
        digits, smallest = (10, 2.0**-14) if self.main.dtype == "float16" else (7, 2.0**-100)
        power_of_two = _from_bits(_bits(rounded) & 0x7F800000)
        return ops.clip(power_of_two, smallest, 2.0**127) * (2.0**-digits / 254)

    def _decode(self, rounded: Node) -> Node:
        return cast(self._rest, "float32") * self._unit(rounded)

    def _encode(self, rest: Node, rounded: Node) -> Node:
        units = ops.floor(
            rest / self._unit(rounded) + cast(self._noise() >> 15, "float32") * 2.0**-16
        )
        return cast(ops.where(units == units, ops.clip(units, -127, 127), 0.0), "int8")


class Bfloat16(Plain):
    def __init__(self, name: str, shape: Shape, dtype: str) -> None:
        super().__init__(name, shape, "bfloat16")
        self.compute_dtype = dtype

    def store(self, value: Node) -> dict[str, Node]:
        value = cast(value, "float32")
        bits = ops.where(value == value, _bits(value) + (self._noise() >> 15), _NAN)
        return {self.name: nodes.convert("bitcast", cast(bits >> 16, "int16"), "bfloat16")}


class Blocks(Plain):
    """The "int8" format: each value is a one-byte float, and each block has a two-byte header.

    The header holds the leading bits of the block's largest value, whether any value is negative,
    and how many of float32's low bits are dropped. A block of similar values keeps six mantissa
    bits. A block with an outlier keeps two, and spans 63 powers of two, or 31 if it needs signs.

    The representable values are a subset of float32's, so they don't shift when the largest value
    changes, as they would with a scale factor. Zero stays zero. In a block without negative values,
    nothing else rounds to zero, which keeps divisors safe. In other blocks, tiny values do.

    | header bits | hold |
    |---|---|
    | 0, 1 and 14 | the bits dropped beyond 17: the sum of bits 0 and 1 as a number, and bit 14 |
    | 2 | whether the block has signs |
    | 3 to 13 | bits 20 to 30 of a float32 that is at least the largest value |
    """

    _LEAST_DROPPED, _MOST_DROPPED = 17, 21

    def __init__(self, name: str, shape: Shape, dtype: str) -> None:
        super().__init__(name, shape, "float32")
        self.main = self.inputs[name] = nodes.tensor(name, shape, "uint8", "float32")
        self._header = self._add("header", "int16", (block_count(math.prod(shape)),), Kind.BLOCK)
        self.compute_dtype = dtype

    def _spread(self, block: Node) -> Node:
        return apply("spread", block, self.main)

    def load(self) -> Node:
        # Read as signed, a byte fills the upper bits with its own highest one.
        header = cast(self._header, "int32")
        byte = cast(nodes.convert("bitcast", self.main, "int8"), "int32")
        dropped = (header & 3) + (header >> 14) + self._LEAST_DROPPED
        levels = 255 - ((header & 4) << 5)
        origin = ((header & 0x3FF8) << 17) - (levels << dropped)
        level = byte & self._spread(levels)
        size = ops.where(level == 0, 0, (level << self._spread(dropped)) + self._spread(origin))
        sign = byte & self._spread((header & 4) << 29)
        return cast(_from_bits(size | sign), self.compute_dtype)

    def store(self, value: Node) -> dict[str, Node]:
        bits = _bits(cast(value, "float32"))
        size, sign = ops.minimum(bits & 0x7FFFFFFF, _NAN), (bits >> 24) & 128
        coarsest = 2**self._MOST_DROPPED
        top = (apply("block_max", size) + (coarsest - 1)) & -coarsest
        # The subtraction wraps around for every size but 0, which therefore never wins.
        lowest = -(2**31) - apply("block_max", -(2**31) - size)
        signs = apply("block_max", sign)
        levels = 255 - signs

        # The fewest dropped bits with which the levels reach from the top to the lowest value.
        finest_steps = cast(
            (top >> self._LEAST_DROPPED) - (lowest >> self._LEAST_DROPPED), "float32"
        )
        excess = finest_steps * ops.where(signs == 0, 1 / 254.001, 1 / 126.001)
        extra = ops.clip((_bits(excess) >> 23) - 126, 0, self._MOST_DROPPED - self._LEAST_DROPPED)
        header = (top >> 17) + (signs >> 5) + ops.where(extra == 4, 2**14 + 3, extra)

        dropped = extra + self._LEAST_DROPPED
        noisy = size + (self._noise() >> self._spread(31 - dropped))
        level = (noisy - self._spread(top - (levels << dropped))) >> self._spread(dropped)
        level = ops.maximum(level, ops.minimum(size, self._spread(levels >> 7)))
        return {self.name: cast(level + sign, "uint8"), self._header.detail: cast(header, "int16")}


_COMPACT = {"bfloat16": Bfloat16, "int8": Blocks}


def of_weight(name: str, shape: Shape, dtype: str, state_dtype: str | None) -> Plain:
    if dtype not in HALVES:
        return Plain(name, shape, dtype)
    return (CompensatedInAByte if state_dtype in _COMPACT else Compensated)(name, shape, dtype)


def of_slot(name: str, shape: Shape, dtype: str, state_dtype: str | None) -> Plain:
    return _COMPACT.get(state_dtype or "", Plain)(name, shape, working_dtype(dtype))


def of_arrays(name: str, like: Plain, arrays: Mapping[str, Any]) -> Plain:
    """The format that a checkpoint's arrays use for this value. `like` is its current format."""
    shape, found = like.main.shape, arrays.get(name)
    if isinstance(like, Compensated):
        is_a_byte = getattr(arrays.get(f"{name}.rest"), "dtype", None) == "int8"
        return of_weight(name, shape, like.main.dtype, "int8" if is_a_byte else None)
    if type(like) is Plain and like.main.dtype in HALVES:
        return like
    dtype = "" if found is None else found.dtype.name
    return of_slot(name, shape, like.compute_dtype, "int8" if dtype == "uint8" else dtype)


def decode(stored: Plain, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """A value in full precision, from the arrays of its variables."""
    return compute({"": stored.load()}, arrays)[""]


def encode(stored: Plain, value: np.ndarray) -> dict[str, np.ndarray]:
    given = nodes.tensor("value", stored.main.shape, stored.compute_dtype, stored.compute_dtype)
    zeros = {key: np.zeros(node.shape, node.dtype) for key, node in stored.inputs.items()}
    inputs = {**zeros, "value": np.asarray(value, stored.compute_dtype), PHASE: 0.0}
    return compute(stored.store(given), inputs)


def compute(outputs: dict[str, Node], inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    with np.errstate(all="ignore"):
        return Program(Graph(outputs), "float64").run(NUMPY, inputs)
