"""Findings as one self-contained page, or as CSV or JSON."""

import base64
import io
import json
import math
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from keras_optim.studies.analysis.findings import Findings
from keras_optim.studies.errors import StudyError
from keras_optim.studies.report import figures, pages, summary

_LOADER = jinja2.PackageLoader("keras_optim.studies.report")
_TEMPLATES = jinja2.Environment(loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined)
FORMATS = (".html", ".csv", ".json")


def png(figure: Any) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", pil_kwargs={"compress_level": 3})
    return image.getvalue()


def html(findings: Findings, template: str, port: int = 0) -> str:
    panels = [(title, base64.b64encode(png(x)).decode()) for title, x in figures.panels(findings)]
    shown = {"findings": findings, "design": findings.design, "panels": panels, "port": port}
    return _TEMPLATES.get_template(template).render(shown, summary=summary, pages=pages)


def _csv(findings: Findings) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would run a name that starts like a formula."""
        is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_risky else value

    return findings.table.reset_index().map(inert).to_csv(index=False, lineterminator="\n")


def _json(findings: Findings) -> str:
    def rows(frame: pd.DataFrame) -> list[dict[str, Any]]:
        finite = frame.replace([math.inf, -math.inf], math.nan).astype(object)
        return finite.where(finite.notna(), None).to_dict("records")

    content: dict[str, Any] = {"design": findings.design.as_data()}
    for name in ("verdict", "advice", "best_arm", "target", "target_loss"):
        content[name] = None if pd.isna(value := getattr(findings, name)) else value
    content |= {"code": summary.recommended_code(findings), "warnings": summary.warnings(findings)}
    content |= {"importance": rows(findings.importance), "runs": rows(findings.runs)}
    content |= {"arms": rows(findings.table.reset_index())}
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def check_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise StudyError(f"'{path}' must end in one of {', '.join(FORMATS)}.")


def save(findings: Findings, path: Path, port: int) -> Path:
    check_path(path := path.expanduser())
    write = {".csv": _csv, ".json": _json}.get(path.suffix.lower())
    text = write(findings) if write else html(findings, "report.html", port)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path
