"""A study's pages in MLflow, and the commands that lead to them."""

import json
import re
import shlex
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from keras_optim.studies.analysis.findings import Findings
from keras_optim.studies.records.runs import JUDGED
from keras_optim.studies.report import colours, summary
from keras_optim.tracking.store import links
from keras_optim.tracking.store import uri as uris
from keras_optim.tracking.store.client import DEFAULT_EXPERIMENT

_VIEW_TAG = "mlflow.sharedViewState."
_VERDICT_TAG = "keras_optim.verdict_of"


def command(findings: Findings, name: str, port: int | None = None) -> str:
    """`report` or `ui` for this study, from any folder."""
    store = findings.records.store
    words = ["keras-optim", name, "--study", findings.design.study, "--tracking-uri", store.address]
    if (experiment := store.name_of(findings.records.experiment_id)) != DEFAULT_EXPERIMENT:
        words.append(f"--experiment={experiment}")
    return shlex.join(words + ["--port", str(port)] * (port is not None))


def run_link(findings: Findings, run_id: str, port: int) -> str:
    records = findings.records
    return links.run(links.base(records.store.address, port), records.experiment_id, run_id)


def _verdict_run(findings: Findings) -> str | None:
    """The ID of the study's own run, which holds its verdict and its figure."""
    store, query = findings.records.store, f"tags.`{_VERDICT_TAG}` = '{findings.design.study}'"
    found = store.search(store.client.search_runs, [findings.records.experiment_id], query)
    return next((run.info.run_id for run in found), None)


def _charts(runs: dict[str, str], metrics: list[str], scale: str) -> dict[str, Any]:
    metrics, axis = list(dict.fromkeys(metrics)), {"xAxisKey": "step", "lineSmoothness": 0}
    chart = axis | {"type": "LINE", "metricSectionId": "all", "xAxisScaleType": scale}
    chart |= {"runsCountToCompare": 100, "displayPoints": True}
    return {
        "searchFilter": f"attributes.run_id IN ({', '.join(map(repr, runs.values()))})",
        "runsHiddenMode": "SHOW_ALL",
        "globalLineChartConfig": axis,
        "compareRunCharts": [chart | {"uuid": name, "metricKey": name} for name in metrics],
        "compareRunSections": [{"uuid": "all", "name": "Curves", "display": True, "columns": 1}],
        "chartsSearchFilter": f"^({'|'.join(map(re.escape, metrics))})$",
    }


def _views(findings: Findings) -> dict[str, dict[str, Any]]:
    """Each list of runs, in the terms of MLflow's shared views."""
    key, is_ascending = findings.judging.key, findings.judging.mode == "min"
    is_judged = any(JUDGED + key in arm.featured.metrics for arm in findings.arms.values())
    metric = f"metrics.`{JUDGED * is_judged}{key}`"
    table = {"searchFilter": findings.records.query, "orderByKey": metric}
    columns = [metric, "params.`learning_rate`", "tags.`diverged`", "tags.`collapsed`"]
    return {
        "Loss curves": _charts(findings.featured_runs(), [key, "val_loss", "loss"], "linear"),
        "Step sizes": _charts(findings.step_size_runs(), ["update_norm"], "log"),
        "All runs": table | {"orderByAsc": is_ascending, "selectedColumns": columns},
    }


def _view_key(findings: Findings, label: str) -> str | None:
    """None where a study stores no views: in format 1, unfinished, or on a managed service."""
    design, address = findings.design, findings.records.store.address
    is_managed = uris.is_azure(address) or uris.is_databricks(address)
    is_stored = design.setup and design.is_complete and not is_managed
    return f"{design.study}-{label.split()[0].lower()}" if is_stored else None


def of_study(findings: Findings, port: int) -> dict[str, str]:
    records, home = findings.records, _verdict_run(findings)
    pages = {"Verdict": run_link(findings, home, port)} if home else {}
    for label, view in _views(findings).items():
        query: dict = {k: view[k] for k in ("searchFilter", "orderByKey") if k in view}
        query |= {"orderByAsc": json.dumps(view["orderByAsc"])} if "orderByAsc" in view else {}
        query = {"viewStateShareKey": key} if (key := _view_key(findings, label)) else query
        query["compareRunsMode"] = "CHART" if "compareRunCharts" in view else "TABLE"
        base = links.base(records.store.address, port)
        pages[label] = links.table(base, records.experiment_id, **query)
    return pages


def publish(findings: Findings, figure: bytes) -> None:
    """Store the views, colour their runs, and give the verdict and the figure a run."""
    records, design = findings.records, findings.design
    store, experiment = records.store, records.experiment_id
    for arm, run_id in [*findings.featured_runs().items(), *findings.step_size_runs().items()]:
        records.tag(run_id, {"mlflow.runColor": colours.of(design, arm)})
    for trial in findings.collapsed:
        tags = {"collapsed": "true", "mlflow.runName": f"collapsed: {design.name_of(trial)}"}
        records.tag(findings.arms[trial.arm].records[trial].run_id, tags)
    name, tags = f"Verdict: {design.title}", {_VERDICT_TAG: design.study}
    home = _verdict_run(findings) or store.create_run(experiment, name, tags)
    with tempfile.TemporaryDirectory() as folder, store.guarded():
        for label, view in _views(findings).items():
            if key := _view_key(findings, label):
                store.client.set_experiment_tag(experiment, _VIEW_TAG + key, json.dumps(view))
        (path := Path(folder, "figure.png")).write_bytes(figure)
        # A description shows an image at its full size, and cuts off what does not fit.
        ImageOps.contain(Image.open(path), (700, 7000)).save(Path(folder, "preview.png"))
        store.client.log_artifacts(home, folder)
        store.client.set_terminated(home)
    records.tag(home, {"mlflow.note.content": _note(findings, home)})


def _as_text(line: str) -> str:
    """Escapes Markdown and HTML, and wraps the line, which MLflow's page does not do."""
    rows = textwrap.wrap(line, 80, break_long_words=False, break_on_hyphens=False)
    escaped = (re.sub(r"[\\`*_\[\]<>&#!|~]", lambda m: f"&#{ord(m[0])};", row) for row in rows)
    return " <br>".join(escaped)


def _note(findings: Findings, run_id: str) -> str:
    code = textwrap.indent(summary.recommended_code(findings), "    ")
    image = f'<img src="get-artifact?path=preview.png&run_uuid={run_id}" alt="figure">'
    parts = [f"**{_as_text(findings.design.title)}**", _as_text(findings.advice), code]
    return "\n\n".join(filter(None, [*parts, _as_text(findings.verdict), image]))
