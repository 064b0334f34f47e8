"""Traces a rule, with all that goes around it, into graphs.

Unscaling, clipping, decay, storage and the moving average are more nodes of the rule's own graph,
so they cost no further pass over memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from keras_optim.lowering.lowered import GRADIENT
from keras_optim.rules import node as nodes
from keras_optim.rules import ops
from keras_optim.rules.graph import Graph, substitute
from keras_optim.rules.node import Node, cast, measured, setting
from keras_optim.rules.operations import Kind
from keras_optim.rules.rule import Rule, Scalars, Slots, Step, Update
from keras_optim.state.form import AVERAGE, SUM, WEIGHT, Form, slot_key
from keras_optim.state.settings import RATE_MULTIPLIER, Settings
from keras_optim.state.state import Needs

#: Where a gradient's squares overflow, its norm is taken of the gradient times this.
_SHRINK = {"float32": 2.0**-80, "float64": 2.0**-600}

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Arrival(NamedTuple):
    """How a weight's gradient comes."""

    #: None if all of it is in the accumulated sum.
    dtype: str | None
    #: Whether it may turn out to have none, which only the table knows.
    is_uncertain: bool = False
    #: Whether rows of zeros are left alone.
    is_lazy: bool = False


class Traced(NamedTuple):
    """One application of the rule."""

    weight: Node
    slots: Slots
    #: What the rule added to the weight, without decoupled decay.
    change: Node


def _traced_once(method: _Method) -> _Method:
    @functools.wraps(method)
    def cached(self: "Recipe", *arguments: Any) -> Any:
        key = (method.__name__, *arguments)
        if key not in self.traces:
            try:
                with self.settings.tracing():
                    self.traces[key] = method(self, *arguments)
            except RuleError:
                raise
            except Exception as error:
                raise RuleError(
                    f"The rule of {type(self.rule).__name__} can't be traced. "
                    f"{type(error).__name__}: {str(error).rstrip('.')}. A rule computes on "
                    "symbols, with Python's operators and `keras_optim.ops`."
                ) from error
        return self.traces[key]

    return cached  # type: ignore[return-value]


class RuleError(ValueError):
    pass


class Recipe:
    """`dtype` is that of the scalars. `forms` are those of all weights."""

    def __init__(self, rule: Rule, settings: Settings, forms: list[Form], dtype: str) -> None:
        self.rule = rule
        self.settings = settings
        self.options = settings.values
        self.dtype = dtype
        self.traces: dict[Any, Any] = {}
        self.kept = rule.initial_scalars()
        self.has_totals = type(rule).totals is not Rule.totals
        self._sample = next((form for form in forms if not form.is_overwritten), None)

    def needs(self, forms: list[Form]) -> Needs:
        graphs = [self.update(form, Arrival(form.dtype), self.options["use_ema"]) for form in forms]
        return Needs(self.kept, self.has_totals, any("has_begun" in each.inputs for each in graphs))

    # Scalars

    @_traced_once
    def _given(self) -> Scalars:
        scalars = self.settings.for_step()
        scalars["count"] = setting("count")
        scalars["learning_rate"] = setting("rate") * setting(RATE_MULTIPLIER)
        scalars["shrinkage"] = scalars["learning_rate"] * scalars["weight_decay"]
        source, count = (measured, "updates") if self.has_totals else (setting, "count")
        for name, start in self.kept.items():
            scalars[name] = ops.where(setting(count) == 1, start, source(f"kept.{name}"))
        return scalars

    def _for_rule(self) -> Scalars:
        is_spent = self.rule.decays_itself and self.options["weight_decay_mode"] == "l2"
        return self._given() | ({"weight_decay": 0.0, "shrinkage": 0.0} if is_spent else {})

    @_traced_once
    def _carried(self) -> Scalars:
        scalars = self._for_rule()
        if self.has_totals and self._sample:
            names = self.totals(self._sample, Arrival(self._sample.dtype)).results
            scalars |= {name.removeprefix("total."): measured(name) for name in names}
        return scalars | self.rule.carry(Step(scalars))

    @_traced_once
    def scalars(self) -> Scalars:
        """All that `rule` sees."""
        return self._carried() | self.rule.prepare(Step(self._carried()))

    @_traced_once
    def carry(self) -> Graph:
        """The kept scalars' next values: as results, or as writes if they are on the device."""
        values = {name: nodes.as_node(self._carried()[name]) + 0 for name in self.kept}
        if not self.has_totals:
            return Graph(values)
        variables = {name: nodes.tensor(name, (), self.dtype, self.dtype) for name in values}
        return Graph(
            {
                name: nodes.apply("fill", old, nodes.lift(values[name], old.type, self.dtype))
                for name, old in variables.items()
            }
        )

    # The gradient

    def _raw_gradient(self, form: Form, arrival: Arrival) -> Node:
        parts = [form.values[SUM].load()] if SUM in form.values else []
        if arrival.dtype:
            given = nodes.tensor(GRADIENT, form.weight.shape, arrival.dtype, form.compute_dtype)
            parts.append(cast(given, form.compute_dtype))
        return functools.reduce(ops.maximum if form.is_overwritten else Node.__add__, parts)

    @_traced_once
    def accumulate(self, form: Form, arrival: Arrival) -> Graph:
        return Graph({SUM: self._raw_gradient(form, arrival)})

    @_traced_once
    def norm(self, form: Form, arrival: Arrival) -> Graph:
        """The gradient's sum of squares, and one that is shrunk in case that overflows."""
        gradient = cast(self._raw_gradient(form, arrival), self.dtype)
        shrunk = ops.sum_of_squares(gradient * _SHRINK[self.dtype])
        return Graph({"squares": ops.sum_of_squares(gradient), "shrunk_squares": shrunk})

    def _gradient(self, form: Form, arrival: Arrival) -> Node:
        """As the rule sees it."""
        options, given = self.options, self._given()
        gradient = self._raw_gradient(form, arrival)
        scale = 1 / (options["gradient_accumulation_steps"] or 1)
        if options["loss_scale_factor"]:
            scale = scale / given["loss_scale_factor"]
        if clipping := next(filter(options.get, ("clipnorm", "global_clipnorm")), None):
            sums = self.norm(form, arrival).outputs
            plain, shrunk = sums.values() if clipping == "clipnorm" else map(measured, sums)
            shrink = ops.where(plain < math.inf, 1.0, _SHRINK[self.dtype])
            norm = ops.sqrt(ops.where(plain < math.inf, plain, shrunk))
            # Their ratio may be too small for the dtype, so the two are applied in turn.
            gradient = gradient * shrink / ops.maximum(norm / given[clipping], shrink / scale)
        elif options["loss_scale_factor"] or options["gradient_accumulation_steps"]:
            gradient = gradient * scale
        if options["clipvalue"]:
            gradient = ops.clip(gradient, -given["clipvalue"], given["clipvalue"])
        if options["weight_decay_mode"] == "l2":
            gradient = gradient + given["weight_decay"] * form.values[WEIGHT].load()
        return gradient

    # The rule

    def _slots(self, form: Form) -> Slots:
        slots, weight = {}, form.values[WEIGHT].load()
        for name, slot in form.slots.items():
            value = slots[name] = form.values[slot_key(name)].load()
            if slot.start:
                is_first = setting("has_begun") == 0
                if callable(slot.start):
                    slots[name] = ops.where(is_first, slot.start(weight), value)
                else:
                    slots[name] = ops.where(is_first & (value == 0), slot.start, value)
        return slots

    def _step(self, form: Form, weight: Node, scalars: Scalars) -> Step:
        own = {
            "weight": weight,
            "matrix": form.weight.matrix,
            "on_accelerator": form.weight.on_accelerator,
            "is_first": setting("has_begun") == 0,
        }
        return Step(own | scalars)

    @_traced_once
    def totals(self, form: Form, arrival: Arrival) -> Graph:
        step = self._step(form, form.values[WEIGHT].load(), self._for_rule())
        terms = self.rule.totals(self._gradient(form, arrival), self._slots(form), step)
        if arrival.is_uncertain:
            terms = {k: ops.where(setting("has_gradient") > 0, v, 0.0) for k, v in terms.items()}
        return Graph({f"total.{name}": ops.sum(term) for name, term in terms.items()})

    @_traced_once
    def apply_rule(self, form: Form, arrival: Arrival) -> Traced:
        weight, mode = form.values[WEIGHT].load(), self.options["weight_decay_mode"]
        if form.is_overwritten:
            return Traced(self._raw_gradient(form, arrival), {}, weight)
        shrinkage = self._given()["shrinkage"]
        if mode == "decoupled" and not self.rule.decays_itself:
            weight = weight - shrinkage * weight
        step, slots = self._step(form, weight, self.scalars()), self._slots(form)
        update = self.rule.rule(self._gradient(form, arrival), dict(slots), step)
        if not isinstance(update, Update):
            raise TypeError(f"`rule` must return an `Update`, not {type(update).__name__}")
        if unknown := update.slots.keys() - slots.keys():
            raise ValueError(f"`rule` returned the slot '{min(unknown)}', but has {list(slots)}")
        change = update.change - shrinkage * weight if mode == "update" else update.change
        change = self.rule.rescale(change, weight, step)
        return Traced(weight + change, slots | update.slots, nodes.as_node(change))

    @_traced_once
    def update(self, form: Form, arrival: Arrival, averages: bool) -> Graph:
        traced = self.apply_rule(form, arrival)
        values = {WEIGHT: traced.weight, **{slot_key(k): v for k, v in traced.slots.items()}}
        conditions = [setting("has_gradient") > 0] if arrival.is_uncertain else []
        if arrival.is_lazy:
            # A row of zeros counts as untouched: once gradients are summed, nothing else tells.
            gradient = self._raw_gradient(form, arrival)
            conditions.append(ops.sum(gradient != 0, tuple(range(1, gradient.ndim))) > 0)
        for condition in conditions:
            values = {k: ops.where(condition, v, form.values[k].load()) for k, v in values.items()}
        if averages:
            values |= self._averaged(form, values[WEIGHT])
        return self._stored(form, values | ({SUM: 0.0} if SUM in form.values else {}))

    @_traced_once
    def constrain(self, form: Form, is_uncertain: bool) -> Graph:
        """Takes the constrained weight in the place of a gradient."""
        value = nodes.tensor(GRADIENT, form.weight.shape, form.compute_dtype, form.compute_dtype)
        if is_uncertain:
            value = ops.where(setting("has_gradient") > 0, value, form.values[WEIGHT].load())
        return self._stored(form, {WEIGHT: value})

    # Averages

    def _averaged(self, form: Form, weight: Node) -> dict[str, Any]:
        given = self._given()
        moved = ops.average(form.values[AVERAGE].load(), weight, given["ema_momentum"])
        # As in Keras, the first update replaces the average.
        average = weight if form.is_overwritten else ops.where(given["count"] == 1, weight, moved)
        if not self.options["ema_overwrite_frequency"]:
            return {AVERAGE: average}
        return {AVERAGE: average, WEIGHT: ops.where(setting("overwrites") > 0, average, weight)}

    @_traced_once
    def average(self, form: Form) -> Graph:
        return self._stored(form, self._averaged(form, form.values[WEIGHT].load()))

    @_traced_once
    def evaluation_weight(self, form: Form) -> Graph | None:
        """What the model holds under `averaged_weights`, if that is anything else."""
        if AVERAGE in form.values:
            own = form.values[AVERAGE].inputs
            return Graph(dict(zip(form.values[WEIGHT].inputs, own.values(), strict=True)))
        step = self._step(form, form.values[WEIGHT].load(), self.settings.for_step())
        value = None if form.is_overwritten else self.rule.averaged_weight(self._slots(form), step)
        return None if value is None else self._stored(form, {WEIGHT: value})

    def _stored(self, form: Form, values: dict[str, Any]) -> Graph:
        outputs: dict[str, Node] = {}
        for name, value in values.items():
            held = form.values[name]
            old = held.load()
            if value is old:
                continue
            if (shape := (old + value).shape) != old.shape:
                raise ValueError(f"the new {name} has shape {shape} in place of {old.shape}")
            value = nodes.lift(value, old.type, held.compute_dtype)
            if value.is_scalar or value.op == "lift" or value.shape != old.shape:
                value = nodes.apply("fill", old, value)
            elif _source(value).op == "input" and _source(value).detail not in (name, GRADIENT):
                value = value * 1  # A copy, since that variable may be written first.
            outputs |= held.store(value)
        return Graph(outputs)

    # Measuring

    @_traced_once
    def scalars_of_last_update(self) -> Scalars:
        """Once the kept scalars have their new values, without those that come from sums."""
        if self.has_totals:
            return self._for_rule()
        kept = {name: setting(f"kept.{name}") for name in self.kept}
        carried = self._carried() | kept
        return carried | self.rule.prepare(Step(carried))

    @_traced_once
    def replay(self, form: Form) -> Node | None:
        """The last update's change from the slots that it left, if they are enough to tell."""
        traced = self.apply_rule(form, Arrival(form.dtype))
        stored = {name: form.values[slot_key(name)].load() for name in form.slots}
        markers = {name: Node.of("stored", (), name, node.type) for name, node in stored.items()}
        change = substitute({"": traced.change}, {traced.slots[n]: markers[n] for n in stored})
        needed = Graph(change).inputs
        if (
            change[""].is_scalar
            or not stored
            or any(
                node.kind != Kind.SETTING or name.startswith("kept.")
                for name, node in needed.items()
            )
        ):
            return None
        return substitute(change, {markers[name]: stored[name] for name in stored})[""]


def _source(node: Node) -> Node:
    """What a node is only a view of."""
    return _source(node.operands[0]) if node.op in ("reshape", "transpose") else node
