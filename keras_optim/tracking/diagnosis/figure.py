"""The figure of a diagnosis, as SVG.

It is drawn at the end of every logged fit, where Matplotlib's half a second would be most of the
logger's cost.
"""

import math
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

from keras_optim.tracking.diagnosis.curves import Curve, Curves
from keras_optim.tracking.diagnosis.findings import Finding

_LEFT, _WIDTH, _PANEL, _GAP = 190, 700, 130, 44
_COLUMNS = 140
_LINES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
_ALARM = "#d62728"
#: The heat map's colours, from low to high.
_SHADES = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])


def draw(curves: Curves, findings: Sequence[Finding]) -> str:
    drawn = [*curves.losses.values(), curves.gradient_norm, curves.update_norm]
    ends = [int(step) for each in drawn if each for step in each.steps[[0, -1]]] or [0]
    figure = _Figure(min(ends) - 1, max(ends))
    figure.lines(", ".join(curves.losses) or "loss", list(curves.losses.values()))
    if curves.gradient_norm:
        figure.lines("gradient norm", [curves.gradient_norm])
        figure.heat_map("gradient norm by layer", curves.gradients)
    else:
        figure.lines("update norm", [curves.update_norm])
        figure.heat_map("change ÷ size by layer", curves.ratios)
    return figure.finish(findings)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers within a range."""
    unit = 10 ** math.floor(math.log10((high - low) / 2))
    gap = next(unit * each for each in (1, 2, 5, 10) if (high - low) / (unit * each) <= 6)
    return [gap * each for each in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _colour(share: float) -> str:
    stops = np.linspace(0, 1, len(_SHADES))
    return "#" + "".join(f"{int(np.interp(share, stops, each)):02x}" for each in _SHADES.T)


_PALETTE = [*map(_colour, np.linspace(0, 1, 24)), _ALARM]


class _Figure:
    """Panels are added from the top down, and share the axis of steps."""

    def __init__(self, first: int, last: int) -> None:
        self._first, self._last, self._top = first, last, _GAP
        style = "font: 12px sans-serif; background: white"
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", style=style)

    def _add(self, tag: str, text: str | None = None, /, **attributes: Any) -> None:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(self._root, tag, named).text = text

    def _x(self, steps: Any) -> Any:
        return _LEFT + (steps - self._first) / (self._last - self._first) * _WIDTH

    def _label(self, text: str, y: float) -> None:
        self._add("text", text, x=_LEFT - 8, y=round(y + 4), text_anchor="end", fill="#444")

    def _close_panel(self, title: str, height: int) -> None:
        self._add("text", title, x=_LEFT, y=self._top - 8, font_weight="bold")
        self._add(
            "rect", x=_LEFT, y=self._top, width=_WIDTH, height=height, fill="none", stroke="#999"
        )
        self._top += height + _GAP

    def lines(self, title: str, curves: list[Curve]) -> None:
        values = np.concatenate([[], *(each.finite().values for each in curves)])
        is_log = len(values) > 0 and values.min() > 0 and values.max() > 100 * values.min()
        scale = np.log10 if is_log else np.asarray
        low, high = scale([values.min(), values.max()]) if len(values) else (0.0, 1.0)
        margin = (high - low) / 20 if high - low > 1e-6 * abs(high) else abs(high) / 20 or 1
        low, high = low - margin, high + margin

        def y(scaled: Any) -> Any:
            return self._top + (high - scaled) / (high - low) * _PANEL

        for tick in _ticks(low, high):
            if not is_log or tick % 1 == 0:
                self._add("path", d=f"M{_LEFT} {y(tick):.0f}h{_WIDTH}", stroke="#eee")
                self._label(f"{10.0**tick if is_log else tick:g}", y(tick))
        band = 2 + math.ceil(_WIDTH / (self._last - self._first))
        for curve, colour in zip(curves, _LINES * len(curves), strict=False):
            for x in np.unique(self._x(curve.steps[np.isnan(curve.values)] - 1) // 2 * 2):
                self._add("rect", x=x, y=self._top, width=band, height=_PANEL, fill="#f7c6c6")
            if finite := curve.finite():
                # Each column of pixels shows its lowest and its highest value, so no spike is lost.
                xs, starts = np.unique(self._x(finite.steps).round(), return_index=True)
                ys = [y(scale(f.reduceat(finite.values, starts))) for f in (np.minimum, np.maximum)]
                points = " ".join(map("{0:.0f},{1:.1f} {0:.0f},{2:.1f}".format, xs, *ys))
                self._add(
                    "polyline", points=points, fill="none", stroke=colour, stroke_linejoin="round"
                )
        self._close_panel(title, _PANEL)

    def heat_map(self, title: str, layers: dict[str, Curve]) -> None:
        values = np.concatenate([[], *(each.finite().values for each in layers.values())])
        if not (values > 0).any():
            return
        high = math.ceil(math.log10(values.max()))
        low = min(max(math.floor(math.log10(values[values > 0].min())), high - 12), high - 1)
        height, width = max(14, min(24, 120 // len(layers))), _WIDTH // _COLUMNS
        for row, (name, curve) in enumerate(layers.items()):
            top = self._top + row * height
            self._label(name if len(name) <= 28 else f"…{name[-27:]}", top + height / 2)
            share = (np.log10(np.maximum(curve.values, 10.0**low)) - low) / (high - low)
            shades = np.where(
                np.isnan(share), len(_PALETTE) - 1, share * (len(_PALETTE) - 2)
            ).astype(int)
            columns = np.minimum((self._x(curve.steps) - _LEFT) // width, _COLUMNS - 1).astype(int)
            # A column shows its highest value, or else the latest one before it.
            cells = shades[np.maximum(np.searchsorted(columns, range(_COLUMNS)) - 1, 0)]
            cells[columns] = 0
            np.maximum.at(cells, columns, shades)
            starts = np.flatnonzero(np.diff(cells, prepend=-1))
            for start, stop in zip(starts, [*starts[1:], _COLUMNS], strict=True):
                box = {"x": _LEFT + start * width, "width": (stop - start) * width}
                self._add(
                    "rect",
                    y=top,
                    height=height,
                    fill=_PALETTE[cells[start]],
                    shape_rendering="crispEdges",
                    **box,
                )
        right = _LEFT + _WIDTH - 170
        for number, colour in enumerate(_PALETTE[:-1]):
            self._add(
                "rect", x=right + 5 * number, y=self._top - 18, width=6, height=10, fill=colour
            )
        self._add("text", f"{10.0**low:g}", x=right - 4, y=self._top - 9, text_anchor="end")
        self._add("text", f"{10.0**high:g}", x=right + 126, y=self._top - 9)
        self._close_panel(title, height * len(layers))

    def finish(self, findings: Sequence[Finding]) -> str:
        bottom = self._top - _GAP
        for tick in (each for each in _ticks(self._first, self._last) if each % 1 == 0):
            self._add(
                "text", f"{tick:,.0f}", x=round(self._x(tick)), y=bottom + 16, text_anchor="middle"
            )
        self._add("text", "step", x=_LEFT + _WIDTH // 2, y=bottom + 34, text_anchor="middle")
        marks: list[tuple[float, list[str]]] = []
        for finding in findings:
            x = round(self._x(finding.step))
            self._add("path", d=f"M{x} {_GAP}V{bottom}", stroke=_ALARM, stroke_dasharray="2 6")
            if not marks or x > marks[-1][0] + 150:
                marks.append((x, []))
            marks[-1][1].append(finding.kind)
        for x, kinds in marks:
            text = ", ".join(dict.fromkeys(kinds))
            self._add("text", text, x=x, y=_GAP - 26, text_anchor="middle", fill=_ALARM)
        self._root.attrib |= {"width": str(_LEFT + _WIDTH + 60), "height": str(bottom + 46)}
        return ElementTree.tostring(self._root, encoding="unicode")
