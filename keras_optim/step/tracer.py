"""Traces an optimizer's update rule into graphs, by calling it with symbolic tensors.

Loss unscaling, clipping, compact storage, the moving average and the logged norms are added to the
rule's own graph, so they need no extra pass over memory.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from keras_optim.lowering.lowered import GRADIENT
from keras_optim.rules import cancellation, ops
from keras_optim.rules import node as nodes
from keras_optim.rules.graph import Graph
from keras_optim.rules.node import Node, cast, measured, setting
from keras_optim.rules.rule import Outcome, Rule, Scalars, Slots, Step
from keras_optim.state.settings import RATE_MULTIPLIER, Settings
from keras_optim.state.spec import AVERAGE, LAST_WEIGHT, SUM, WEIGHT, WeightSpec, slot_key
from keras_optim.state.state import HAS_BEGUN, HAS_GRADIENT, HAS_LAST_WEIGHT, MEASURES, Needs
from keras_optim.step import guard

#: If a gradient's sum of squares overflows, its norm is computed after scaling it by this factor.
_SHRINK = {"float32": 2.0**-80, "float64": 2.0**-600}

_Method = TypeVar("_Method", bound=Callable[..., Any])


class GradientSpec(NamedTuple):
    """The form in which a weight's gradient arrives."""

    #: None if the step passes no gradient tensor, because it is already in the accumulated sum.
    dtype: str | None
    #: Whether only the `HAS_GRADIENT` flag, at run time, can tell if the weight has a gradient.
    is_uncertain: bool = False
    #: Whether rows of zeros are left alone.
    is_lazy: bool = False


class RuleError(ValueError):
    pass


def _traced_once(method: _Method) -> _Method:
    @functools.wraps(method)
    def cached(self: "Tracer", *arguments: Any) -> Any:
        key = (method.__name__, *arguments)
        if key not in self.traces:
            try:
                with self.settings.tracing():
                    self.traces[key] = method(self, *arguments)
            except RuleError:
                raise
            except Exception as error:
                raise RuleError(
                    f"The rule of {self.rule.name} can't be traced. "
                    f"{type(error).__name__}: {str(error).rstrip('.')}. A rule computes on "
                    "symbols, with Python's operators and `keras_optim.ops`."
                ) from error
        return self.traces[key]

    return cached  # type: ignore[return-value]


class Tracer:
    """Builds and caches the graphs for one optimizer's step.

    `specs` describes all of its weights, and `dtype` is the dtype that scalars are computed in.
    """

    def __init__(self, rule: Rule, settings: Settings, specs: list[WeightSpec], dtype: str) -> None:
        self.rule = rule
        self.settings = settings
        self.options = settings.values
        self.dtype = dtype
        self.traces: dict[Any, Any] = {}
        self.may_skip = bool(self.options["skip_nonfinite"] or self.options["skip_spikes"])
        self._specs = specs

    def needs(self) -> Needs:
        averages = self.options["use_ema"]
        graphs = [self.update(x, GradientSpec(x.dtype), averages, False) for x in set(self._specs)]
        return Needs(
            self.rule.kept,
            shares_kept=self.rule.totals is not None,
            first_update=any(HAS_BEGUN in each.inputs for each in graphs),
            has_average=bool(averages or self.rule.averaged_weight),
        )

    def subtracted_slots(self, spec: WeightSpec) -> set[str]:
        outcome = self.outcome(spec, GradientSpec(spec.dtype))
        slots = {spec.values[slot_key(name)].main: name for name in spec.slots}
        outputs = map(nodes.as_node, (outcome.weight, *outcome.slots.values()))
        return cancellation.subtracted_slots(outputs, slots)

    # Scalars

    @_traced_once
    def _given(self) -> Scalars:
        """The scalars known before the rule runs: options, count, rate and last update's state."""
        scalars = self.settings.for_step()
        scalars["count"] = setting("count")
        scalars["learning_rate"] = setting("rate") * setting(RATE_MULTIPLIER)
        scalars["shrinkage"] = scalars["learning_rate"] * scalars["weight_decay"]
        source, count = (measured, "updates") if self.rule.totals else (setting, "count")
        for name, start in self.rule.kept.items():
            scalars[name] = ops.where(setting(count) == 1, start, source(f"kept.{name}"))
        return scalars

    def _for_rule(self) -> Scalars:
        # L2 decay is already in the gradient, so a rule that decays weights must not do it again.
        is_already_decayed = self.rule.decays_itself and self.options["weight_decay_mode"] == "l2"
        return self._given() | (
            {"weight_decay": 0.0, "shrinkage": 0.0} if is_already_decayed else {}
        )

    @_traced_once
    def _carried(self) -> Scalars:
        scalars = self._for_rule()
        sample = next((spec for spec in self._specs if not spec.is_overwritten), None)
        if self.rule.totals and sample:
            names = self.totals(sample, GradientSpec(sample.dtype)).results
            scalars |= {name.removeprefix("total."): measured(name) for name in names}
        return scalars | self.rule.carry(Step(scalars))

    @_traced_once
    def scalars(self) -> Scalars:
        """Every scalar that the rule can read from `step`."""
        return self._carried() | self.rule.prepare(Step(self._carried()))

    @_traced_once
    def carry(self) -> Graph:
        """Computes the next values of the scalars that the rule keeps between updates.

        If they depend on `totals`, they live on the device, and the graph writes them there.
        """
        values = {name: nodes.as_node(self._carried()[name]) + 0 for name in self.rule.kept}
        if not self.rule.totals:
            return Graph(values)
        writes = self._scalar_writes(values)
        return self._unless_skipped(writes, {k: v.operands[0] for k, v in writes.items()})

    @_traced_once
    def guard(self) -> Graph:
        """Decides whether to skip the update, once the gradient's norm is known."""
        norm, shrink = self._norm_of(measured("squares"), measured("shrunk_squares"))
        limit = self._given()["skip_spikes"]
        return Graph(self._scalar_writes(guard.decide(norm, self._scale() / shrink, limit)))

    def _scalar_writes(self, values: Mapping[str, Node]) -> dict[str, Node]:
        """A scalar variable is written like a weight of one element."""
        variables = {name: nodes.tensor(name, (), self.dtype, self.dtype) for name in values}
        return {
            name: nodes.apply("fill", old, nodes.lift(values[name], old.type, self.dtype))
            for name, old in variables.items()
        }

    @_traced_once
    def reported_scalars(self) -> Scalars:
        """The scalars to log for an update, such as its learning rate, as they were before it."""
        given = self._for_rule()
        rate = self.rule.rate_in_effect(Step(given))
        shared = self.rule.kept if self.rule.totals else ()
        return {"learning_rate": rate} | {name: given[name] for name in shared}

    @_traced_once
    def corrections(self) -> Scalars:
        """The bias corrections of the last update, once the kept scalars have their new values."""
        if self.rule.totals:
            return {}
        carried = self._carried() | {name: setting(f"kept.{name}") for name in self.rule.kept}
        scalars = self.rule.prepare(Step(carried))
        return {
            k: scalars[f"{k}_correction"]
            for k in ("first", "second")
            if f"{k}_correction" in scalars
        }

    # The gradient

    def _raw_gradient(self, spec: WeightSpec, given: GradientSpec) -> Node:
        parts = [spec.values[SUM].load()] if SUM in spec.values else []
        if given.dtype:
            gradient = nodes.tensor(GRADIENT, spec.weight.shape, given.dtype, spec.compute_dtype)
            parts.append(cast(gradient, spec.compute_dtype))
        return functools.reduce(ops.maximum if spec.is_overwritten else Node.__add__, parts)

    @_traced_once
    def accumulate(self, spec: WeightSpec, given: GradientSpec) -> Graph:
        return Graph({SUM: self._raw_gradient(spec, given)})

    @_traced_once
    def norm(self, spec: WeightSpec, given: GradientSpec) -> Graph:
        """The gradient's sum of squares, and a scaled-down copy to use if that overflows."""
        gradient = cast(self._raw_gradient(spec, given), self.dtype)
        shrunk = ops.sum_of_squares(gradient * _SHRINK[self.dtype])
        return Graph({"squares": ops.sum_of_squares(gradient), "shrunk_squares": shrunk})

    def _norm_of(self, squares: Node, shrunk_squares: Node) -> tuple[Node, Node]:
        """The norm times a factor that keeps it finite, and that factor."""
        fits = squares < math.inf
        norm = ops.sqrt(ops.where(fits, squares, shrunk_squares))
        return norm, ops.where(fits, 1.0, _SHRINK[self.dtype])

    def _scale(self) -> Any:
        """The factor that averages the summed gradient over micro-batches and undoes loss scale."""
        scale = 1 / (self.options["gradient_accumulation_steps"] or 1)
        return (
            scale / self._given()["loss_scale_factor"]
            if self.options["loss_scale_factor"]
            else scale
        )

    def _unscaled(self, spec: WeightSpec, given: GradientSpec) -> Node:
        gradient, scale = self._raw_gradient(spec, given), self._scale()
        return gradient * scale if isinstance(scale, Node) or scale != 1 else gradient

    def _gradient(self, spec: WeightSpec, given: GradientSpec) -> Node:
        """The gradient that the rule gets: accumulated, unscaled and clipped."""
        options, scalars = self.options, self._given()
        gradient = self._unscaled(spec, given)
        if clipping := next(filter(options.get, ("clipnorm", "global_clipnorm")), None):
            sums = self.norm(spec, given).outputs
            norm, shrink = self._norm_of(
                *(sums.values() if clipping == "clipnorm" else map(measured, sums))
            )
            # `shrink / divisor` could underflow, so multiply and divide in two steps.
            divisor = ops.maximum(norm / scalars[clipping], shrink / self._scale())
            gradient = self._raw_gradient(spec, given) * shrink / divisor
        if options["clipvalue"]:
            gradient = ops.clip(gradient, -scalars["clipvalue"], scalars["clipvalue"])
        if options["weight_decay_mode"] == "l2":
            gradient = gradient + scalars["weight_decay"] * spec.values[WEIGHT].load()
        return gradient

    # The rule

    def _slots(self, spec: WeightSpec) -> Slots:
        """The slots' values, or their initial values if the weight is new or was reassigned."""
        slots, is_first = {}, setting(HAS_BEGUN) == 0
        for name, slot in spec.slots.items():
            value = slots[name] = spec.values[slot_key(name)].load()
            if callable(slot.start):
                start = slot.start(spec.values[WEIGHT].load())
                slots[name] = ops.where(is_first | _was_replaced(spec, value), start, value)
            elif slot.start:
                slots[name] = ops.where(is_first & (value == 0), slot.start, value)
        return slots

    def _step(self, spec: WeightSpec, scalars: Scalars, is_touched: Node | None = None) -> Step:
        own = {"weight": spec.values[WEIGHT].load(), "is_first": setting(HAS_BEGUN) == 0}
        facts = {k: v for k, v in spec.weight._asdict().items() if k != "shape"}
        return Step(own | facts | {"is_touched": is_touched} | scalars)

    @_traced_once
    def totals(self, spec: WeightSpec, given: GradientSpec) -> Graph:
        assert self.rule.totals is not None
        step = self._step(spec, self._for_rule())
        terms = self.rule.totals(self._gradient(spec, given), self._slots(spec), step)
        if given.is_uncertain:
            terms = {k: ops.where(setting(HAS_GRADIENT) > 0, v, 0.0) for k, v in terms.items()}
        return Graph(
            {f"total.{name}": ops.sum(nodes.as_node(term)) for name, term in terms.items()}
        )

    @_traced_once
    def outcome(self, spec: WeightSpec, given: GradientSpec) -> Outcome:
        raw, is_touched = self._raw_gradient(spec, given), None
        if spec.is_overwritten:
            return Outcome(raw, raw, raw, {})
        if given.is_lazy:
            # A row of zeros counts as unused, since a summed gradient no longer has its indices.
            is_touched = ops.sum(raw != 0, tuple(range(1, raw.ndim))) > 0
        step = self._step(spec, self.scalars(), is_touched)
        return self.rule.apply(self._gradient(spec, given), self._slots(spec), step)

    @_traced_once
    def update(
        self, spec: WeightSpec, given: GradientSpec, averages: bool, measures: bool
    ) -> Graph:
        outcome = self.outcome(spec, given)
        values = _by_key(outcome.weight, outcome.slots)
        if given.is_uncertain:
            old = _by_key(spec.values[WEIGHT].load(), self._slots(spec))
            values = {k: ops.where(setting(HAS_GRADIENT) > 0, v, old[k]) for k, v in values.items()}
        if averages:
            values |= self._averaged(spec, values[WEIGHT])
        outputs = self._unless_skipped(self._stored(spec, values), spec.variables).outputs
        # Clear the accumulated gradient even if the update is skipped.
        outputs |= self._stored(spec, {SUM: 0.0} if SUM in spec.values else {})
        return Graph(outputs | (self.measures(spec, given).outputs if measures else {}))

    @_traced_once
    def measures(self, spec: WeightSpec, given: GradientSpec) -> Graph:
        """This weight's sums of squares, from which the logger computes its norms."""
        if spec.is_overwritten:
            return Graph({})
        gradient, weight = self._unscaled(spec, given), spec.values[WEIGHT].load()
        change = self.outcome(spec, given).change
        if given.is_uncertain:
            change = ops.where(setting(HAS_GRADIENT) > 0, change, 0.0)
        tensors = (gradient, _in_shape_of(weight, change), weight)
        sums = {
            f"measure.{k}": ops.sum_of_squares(x) for k, x in zip(MEASURES, tensors, strict=True)
        }
        if self.options["clipvalue"]:
            sums["clipped"] = ops.sum(abs(gradient) > self._given()["clipvalue"])
        return Graph(sums)

    @_traced_once
    def constrain(self, spec: WeightSpec, name: str, is_uncertain: bool) -> Graph:
        """Stores the result of a weight constraint, which is passed in as the gradient input."""
        value = nodes.tensor(GRADIENT, spec.weight.shape, spec.compute_dtype, spec.compute_dtype)
        if is_uncertain:
            value = ops.where(setting(HAS_GRADIENT) > 0, value, spec.values[name].load())
        return self._unless_skipped(self._stored(spec, {name: value}), spec.variables)

    def constrained_values(self, spec: WeightSpec) -> list[str]:
        """What a constraint applies to: the weight, and any slots that start as a copy of it.

        If those slots were not constrained, they would pull the weight back out of bounds.
        """
        weight = spec.values[WEIGHT].load()
        starts = {name: spec.slots[name].start for name in spec.slots_from_weight}
        return [
            WEIGHT,
            *(
                slot_key(k)
                for k, start in starts.items()
                if callable(start) and start(weight) is weight
            ),
        ]

    # Averages

    def _averaged(self, spec: WeightSpec, weight: Node) -> dict[str, Any]:
        given, old = self._given(), spec.values[AVERAGE].load()
        # As in Keras, the first update replaces the average. So does the first after a NaN.
        starts = (given["count"] == 1) | ~(abs(old) < math.inf)
        moved = ops.where(starts, weight, ops.average(old, weight, given["ema_momentum"]))
        average = weight if spec.is_overwritten else moved
        if not self.options["ema_overwrite_frequency"]:
            return {AVERAGE: average}
        return {AVERAGE: average, WEIGHT: ops.where(setting("overwrites") > 0, average, weight)}

    @_traced_once
    def average(self, spec: WeightSpec) -> Graph:
        values = self._averaged(spec, spec.values[WEIGHT].load())
        if WEIGHT in values:
            values = self._restarted(spec) | values
        return self._unless_skipped(self._stored(spec, values), spec.variables)

    def _restarted(self, spec: WeightSpec) -> dict[str, Node]:
        slots = self._slots(spec)
        return {slot_key(name): slots[name] for name in spec.slots_from_weight}

    @_traced_once
    def copy(self, spec: WeightSpec, *moves: tuple[str, str]) -> Graph:
        """Copies values, given as (target, source) pairs. It reads first, so it can also swap."""
        outputs = {}
        for target, source in moves:
            inputs = (spec.values[name].inputs for name in (target, source))
            for key, node in zip(next(inputs), next(inputs).values(), strict=False):
                outputs[key] = cast(node * 1, node.dtype)
        return Graph(outputs)

    @_traced_once
    def start(self, spec: WeightSpec, names: frozenset[str]) -> Graph:
        """Gives these slots their starting values now."""
        weight, starts = (
            spec.values[WEIGHT].load(),
            {k: spec.slots[k].start for k in names & spec.slots.keys()},
        )
        values = {
            slot_key(k): start(weight) if callable(start) else start for k, start in starts.items()
        }
        return Graph(self._stored(spec, values))

    @_traced_once
    def put_in_own_average(self, spec: WeightSpec) -> Graph:
        """Writes the rule's average into the weight, and saves the old value in `LAST_WEIGHT`.

        The stored rounding error of a 16-bit weight is left alone, for when training resumes.
        """
        if spec.is_overwritten or self.rule.averaged_weight is None:
            return Graph({})
        step, weight = self._step(spec, self._given()), spec.values[WEIGHT].main
        average = self.rule.averaged_weight(self._slots(spec), step)
        outputs = self._stored(spec, self._restarted(spec))
        outputs |= self.copy(spec, (LAST_WEIGHT, WEIGHT)).outputs
        if average is not None:
            outputs[WEIGHT] = cast(
                _in_shape_of(spec.values[WEIGHT].load(), average) * 1, weight.dtype
            )
        return Graph(outputs)

    # Storing

    def _stored(self, spec: WeightSpec, values: dict[str, Any]) -> dict[str, Node]:
        outputs: dict[str, Node] = {}
        for name, value in values.items():
            stored = spec.values[name]
            old = stored.load()
            if value is old:
                continue
            if (shape := (old + value).shape) != old.shape:
                raise ValueError(f"the new {name} has shape {shape} in place of {old.shape}")
            value = _in_shape_of(old, value)
            if _source(value).op == "input" and _source(value).detail not in (name, GRADIENT):
                value = value * 1  # A copy, since that variable may be written first.
            outputs |= stored.store(value)
        if WEIGHT in values and spec.slots_from_weight:
            weight = outputs.get(WEIGHT, spec.values[WEIGHT].main)
            outputs[LAST_WEIGHT] = cast(weight * 1, weight.dtype)
        return outputs

    def _unless_skipped(self, outputs: dict[str, Node], variables: Mapping[str, Node]) -> Graph:
        """Write the outputs only if the update is accepted.

        The choice is made on the stored bits, so a skipped update does not round any slot again.
        """
        if self.may_skip:
            is_accepted = measured("guard.is_accepted") > 0
            outputs = {
                name: nodes.apply(
                    "where",
                    nodes.lift(is_accepted, new.type, "bool"),
                    new,
                    variables[name],
                )
                for name, new in outputs.items()
            }
        return Graph(outputs)


def _by_key(weight: Node, slots: Slots) -> dict[str, Node]:
    return {WEIGHT: weight, **{slot_key(name): value for name, value in slots.items()}}


def _was_replaced(spec: WeightSpec, slot: Node) -> Node:
    """Where something other than the optimizer has changed the weight, in the slot's shape."""
    differs = spec.values[WEIGHT].main != spec.values[LAST_WEIGHT].main
    if slot.shape != spec.weight.shape:
        differs = ops.sum(differs) > 0
    return (setting(HAS_LAST_WEIGHT) > 0) & differs


def _in_shape_of(like: Node, value: Any) -> Node:
    value = nodes.lift(value, like.type, like.dtype)
    is_smaller = value.is_scalar or value.op == "lift" or value.shape != like.shape
    return nodes.apply("fill", like, value) if is_smaller else value


def _source(node: Node) -> Node:
    """The node that this one merely reshapes or renames."""
    return _source(node.operands[0]) if node.op in ("reshape", "transpose") else node
