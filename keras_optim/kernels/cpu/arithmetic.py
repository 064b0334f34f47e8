"""Arithmetic on scalars and vectors, written as LLVM assembly."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_optim.rules.operations import FLOATS, NUMBER

_TYPES = {
    NUMBER: "double",
    "float64": "double",
    "float32": "float",
    "float16": "half",
    "bfloat16": "i16",
    "int64": "i64",
    "int32": "i32",
    "int16": "i16",
    "int8": "i8",
    "uint8": "i8",
    "bool": "i1",
}
_SUFFIXES = {"double": "f64", "float": "f32"}
_FLOAT_INSTRUCTIONS = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "less": "fcmp olt",
    "less_equal": "fcmp ole",
    "equal": "fcmp oeq",
    "not_equal": "fcmp une",
}
_INTEGER_INSTRUCTIONS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "less": "icmp slt",
    "less_equal": "icmp sle",
    "equal": "icmp eq",
    "not_equal": "icmp ne",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "logical_and": "and",
    "logical_or": "or",
    "left_shift": "shl",
    "right_shift": "ashr",
}
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "floor": "floor", "exp": "exp", "log": "log"}
#: Called from the C library, one element at a time.
_LIBRARY_FUNCTIONS = ("expm1", "log1p", "tanh")


class Value(NamedTuple):
    text: str
    dtype: str
    lanes: int

    @property
    def type(self) -> str:
        return _type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def _type(dtype: str, lanes: int) -> str:
    return _TYPES[dtype] if lanes == 1 else f"<{lanes} x {_TYPES[dtype]}>"


def _item_size(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def _is_float(dtype: str) -> bool:
    return dtype in (NUMBER, "float16", *FLOATS)


def literal(number: float, dtype: str, lanes: int) -> Value:
    if _is_float(dtype):
        with np.errstate(over="ignore"):
            rounded = float(np.float32(number)) if dtype == "float32" else number
        text = f"0x{struct.pack('>d', rounded).hex()}"
    else:
        text = str(int(number))
    if lanes > 1:
        text = f"<{', '.join([f'{_TYPES[dtype]} {text}'] * lanes)}>"
    return Value(text, dtype, lanes)


def numbers(integers: Sequence[int]) -> Value:
    return Value(f"<{', '.join(f'i32 {each}' for each in integers)}>", "int32", len(integers))


class Arithmetic:
    """Emits instructions, one line each."""

    def __init__(self, declarations: set[str]) -> None:
        self.lines: list[str] = []
        self._declarations = declarations

    def emit(self, instruction: str, dtype: str = "", lanes: int = 1) -> Value:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return Value(f"%v{len(self.lines) - 1}", dtype, lanes)

    def binary(self, op: str, left: Value, right: Value | float) -> Value:
        if not isinstance(right, Value):
            right = literal(right, left.dtype, left.lanes)
        if op in ("maximum", "minimum"):
            wins = self.binary("less", *((right, left) if op == "maximum" else (left, right)))
            if _is_float(left.dtype):  # A NaN on either side comes through.
                wins = self.binary("logical_or", wins, self.binary("not_equal", left, left))
            return self.select(wins, left, right)
        name = (_FLOAT_INSTRUCTIONS if _is_float(left.dtype) else _INTEGER_INSTRUCTIONS)[op]
        return self.emit(
            f"{name} {left}, {right.text}", "bool" if "cmp" in name else left.dtype, left.lanes
        )

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self.emit(f"select {condition}, {if_true}, {if_false}", *if_true[1:])

    def call(self, function: str, *arguments: Value) -> Value:
        like = arguments[0]
        types = ", ".join(each.type for each in arguments)
        self._declarations.add(f"declare {like.type} @{function}({types})")
        return self.emit(
            f"call {like.type} @{function}({', '.join(map(str, arguments))})", *like[1:]
        )

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        like = arguments[0]
        width = f"v{like.lanes}" if like.lanes > 1 else ""
        return self.call(f"llvm.{name}.{width}{_SUFFIXES[_TYPES[like.dtype]]}", *arguments)

    def library(self, name: str, x: Value) -> Value:
        if x.lanes == 1:
            return self.cast(self.call(name, self.cast(x, "float64")), x.dtype)
        result = x
        for lane in range(x.lanes):
            element = self.library(name, self.emit(f"extractelement {x}, i32 {lane}", x.dtype))
            result = self.emit(f"insertelement {result}, {element}, i32 {lane}", *x[1:])
        return result

    def convert(self, instruction: str, x: Value, dtype: str) -> Value:
        return self.emit(f"{instruction} {x} to {_type(dtype, x.lanes)}", dtype, x.lanes)

    def cast(self, x: Value, dtype: str) -> Value:
        if x.dtype == "bfloat16":
            bits = self.binary("left_shift", self.convert("zext", x, "int32"), 16)
            return self.cast(self.convert("bitcast", bits, "float32"), dtype)
        if dtype == "bfloat16":
            return self._round_to_bfloat16(self.cast(x, "float32"))
        if _TYPES[x.dtype] == _TYPES[dtype]:
            return x._replace(dtype=dtype)
        if dtype == "bool":
            return self.binary("not_equal", x, 0)
        is_unsigned = x.dtype in ("bool", "uint8")
        if _is_float(x.dtype) != _is_float(dtype):
            instruction = "fptosi" if _is_float(x.dtype) else "uitofp" if is_unsigned else "sitofp"
        elif _bits(dtype) < _bits(x.dtype):
            instruction = "fptrunc" if _is_float(dtype) else "trunc"
        else:
            instruction = "fpext" if _is_float(dtype) else "zext" if is_unsigned else "sext"
        return self.convert(instruction, x, dtype)

    def _round_to_bfloat16(self, x: Value) -> Value:
        bits = self.convert("bitcast", x, "int32")
        is_odd = self.binary("bitwise_and", self.binary("right_shift", bits, 16), 1)
        rounded = self.binary("add", self.binary("add", bits, 0x7FFF), is_odd)
        nan = literal(0x7FC00000, "int32", x.lanes)
        rounded = self.select(self.binary("equal", x, x), rounded, nan)
        return self.convert("trunc", self.binary("right_shift", rounded, 16), "bfloat16")

    def spread(self, x: Value, lanes: int) -> Value:
        if lanes == 1:
            return x
        one = self.emit(f"insertelement {_type(x.dtype, lanes)} undef, {x}, i32 0", x.dtype, lanes)
        return self.shuffle(one, [0] * lanes)

    def shuffle(self, x: Value, lanes: Sequence[int]) -> Value:
        return self.emit(
            f"shufflevector {x}, {x.type} undef, {numbers(lanes)}", x.dtype, len(lanes)
        )

    def reduce(self, op: str, x: Value) -> Value:
        while x.lanes > 2:
            halves = (range(x.lanes // 2), range(x.lanes // 2, x.lanes))
            x = self.binary(op, *(self.shuffle(x, half) for half in halves))
        return self.binary(
            op, *(self.emit(f"extractelement {x}, i32 {i}", x.dtype) for i in (0, 1))
        )

    def elementwise(self, op: str, *operands: Value) -> Value:
        x = operands[0]
        match op:
            case "where":
                return self.select(*operands)
            case "negative" if _is_float(x.dtype):
                return self.emit(f"fneg {x}", *x[1:])
            case "negative":
                return self.binary("multiply", x, -1)
            case "logical_not":
                return self.binary("equal", x, 0)
            case "power":
                return self.intrinsic("pow", *operands)
            case "remainder":
                rest = self.emit(f"frem {x}, {operands[1].text}", *x[1:])
                is_across = self.binary("less", self.binary("multiply", rest, operands[1]), 0)
                return self.select(is_across, self.binary("add", rest, operands[1]), rest)
            case "sign":
                one = self.intrinsic("copysign", literal(1, *x[1:]), x)
                return self.select(
                    self.emit(f"fcmp ueq {x}, zeroinitializer", "bool", x.lanes), x, one
                )
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], x)
        return self.library(op, x) if op in _LIBRARY_FUNCTIONS else self.binary(op, *operands)

    def address(self, base: str, offset: str | int, dtype: str, lanes: int = 1) -> str:
        """The location of element `offset`, counted in vectors of that type."""
        distance = self.emit(f"mul i64 {offset}, {_item_size(dtype) * lanes}")
        return self.emit(f"add i64 {base}, {distance.text}").text

    def pointer(self, base: str, offset: str | int, dtype: str, lanes: int = 1) -> str:
        kind, address = _type(dtype, lanes), self.address(base, offset, dtype, lanes)
        return f"{kind}* {self.emit(f'inttoptr i64 {address} to {kind}*').text}, align 1"

    def load(self, base: str, offset: str | int, dtype: str, lanes: int = 1) -> Value:
        pointer = self.pointer(base, offset, dtype, lanes)
        return self.emit(f"load {pointer.partition('*')[0]}, {pointer}", dtype, lanes)

    def store(self, value: Value, base: str, offset: str | int) -> None:
        pointer = self.pointer(base, offset, value.dtype, value.lanes)
        self.lines.append(f"store {value}, {pointer}")


def _bits(dtype: str) -> int:
    return {"bool": 1, NUMBER: 64}.get(dtype) or 8 * _item_size(dtype)
