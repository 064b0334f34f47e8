"""Findings as one self-contained page, or as CSV or JSON."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from keras_optim.studies.analysis.findings import Findings
from keras_optim.studies.errors import StudyError
from keras_optim.studies.report import figures, pages, summary

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("keras_optim.studies.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
FORMATS = (".html", ".csv", ".json")


def png(figure: Any) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", pil_kwargs={"compress_level": 3})
    return image.getvalue()


def _context(findings: Findings) -> dict[str, Any]:
    panels = [
        (title, base64.b64encode(png(each)).decode()) for title, each in figures.panels(findings)
    ]
    return {"findings": findings, "design": findings.design, "summary": summary, "panels": panels}


def fragment(findings: Findings) -> str:
    return _TEMPLATES.get_template("findings.html").render(_context(findings))


def _page(findings: Findings, port: int) -> str:
    return _TEMPLATES.get_template("report.html").render(_context(findings), pages=pages, port=port)


def _csv(findings: Findings) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would run a name that starts like a formula."""
        is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_risky else value

    return findings.table.reset_index().map(inert).to_csv(index=False, lineterminator="\n")


def _json(findings: Findings) -> str:
    def rows(frame: pd.DataFrame) -> list[dict[str, Any]]:
        finite = frame.replace([float("inf"), -float("inf")], float("nan")).astype(object)
        return finite.where(finite.notna(), None).to_dict("records")

    content = {
        "design": findings.design.as_data(),
        "verdict": findings.verdict,
        "advice": findings.advice,
        "importance": rows(findings.importance),
        "best_arm": findings.best_arm,
        "code": summary.recommended_code(findings),
        "warnings": summary.warnings(findings),
        "target": None if pd.isna(findings.target) else findings.target,
        "target_loss": None if pd.isna(findings.target_loss) else findings.target_loss,
        "arms": rows(findings.table.reset_index()),
        "runs": rows(findings.runs),
    }
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def check_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise StudyError(f"'{path}' must end in one of {', '.join(FORMATS)}.")


def save(findings: Findings, path: Path, port: int) -> Path:
    check_path(path)
    suffix, path = path.suffix.lower(), path.expanduser()
    text = (
        _page(findings, port)
        if suffix == ".html"
        else (_csv if suffix == ".csv" else _json)(findings)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path
