"""Reading a table of labelled texts, as people type it or save it from a spreadsheet."""

import codecs
import csv
import io
import re

import numpy as np
import pandas as pd

DELIMITERS = {"\t": "tab", ";": "semicolon", ",": "comma"}
LABEL_NAMES = ("label", "labels", "class", "category", "target", "sentiment")
TEXT_NAMES = ("text", "texts", "sentence", "review", "content")
#: How many rows may stand above the data, and how many words a label or a heading may have.
MOST_HEADINGS, MOST_WORDS = 5, 4


class UnreadableError(ValueError):
    pass


def read(path):
    """The texts, each one's class as a number, and the classes' names in lower case."""
    try:
        table = _labelled(_table(_decoded(path)))
    except (UnreadableError, OSError) as error:
        raise SystemExit(f"{path}: {error}") from None
    classes, labels = np.unique(table["label"].to_numpy(str), return_inverse=True)
    return table["text"].tolist(), labels, classes.tolist()


def _decoded(path):
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        decoded = content.decode("utf-16", "replace")
    else:  # Row by row, since a row that was pasted in may have another encoding than the rest.
        decoded = "\n".join(map(_row_as_text, content.splitlines()))
    if "\0" in decoded or "\ufffd" in decoded:
        raise UnreadableError("this is no text file. Save it as CSV, in UTF-8.")
    lines = re.split(r"\r\n|\r|\n", decoded.lstrip("\ufeff").rstrip("\x1a"))
    if not any(line.strip() for line in lines):
        raise UnreadableError("the file is empty.")
    return "\n".join(lines)


def _row_as_text(row):
    try:
        return row.decode("utf-8")
    except UnicodeDecodeError:
        return row.decode("cp1252", "replace")


def _table(content):
    """Cells by row number, cut at the first delimiter that gives a column of labels."""
    for delimiter in DELIMITERS:
        cells = _cells(content, delimiter)
        is_split = len(cells) and ((cells != "").sum(axis=1) > 1).mean() > 0.5
        if is_split and cells.apply(_is_label_like).any():
            return cells
    raise UnreadableError(
        "found no column of labels. Each row needs a label and a text, with a tab, a comma or a "
        "semicolon between them, and labels must repeat."
    )


def _cells(content, delimiter):
    quoting = csv.QUOTE_MINIMAL
    try:
        rows = list(csv.reader(io.StringIO(content), delimiter=delimiter, strict=True))
    except csv.Error:  # Its quotes belong to the texts. pandas would silently join rows.
        quoting, rows = csv.QUOTE_NONE, [line.split(delimiter) for line in content.split("\n")]
    for number, row in enumerate(rows, 1):
        if _joins_rows(row, rows, delimiter):
            raise UnreadableError(
                f"a quotation that opens in row {number} takes in the rows after it. Close it "
                "there, or delete the quotation mark."
            )
    cells = pd.read_csv(
        io.StringIO(content),
        sep=delimiter,
        names=range(max(map(len, rows))),
        quoting=quoting,
        dtype=str,
        keep_default_na=False,
        skip_blank_lines=False,
    ).fillna("")
    is_filled = cells.map(str.strip) != ""
    cells = cells.loc[is_filled.any(axis=1), is_filled.any(axis=0)]
    if _are_cut(cells):
        cells = _rejoined(cells, delimiter)
    return cells.map(lambda cell: " ".join(cell.split())).set_axis(cells.index + 1)


def _joins_rows(row, rows, delimiter):
    """Whether a quoted cell has a further line that starts or ends with another row's label."""
    lines = [line for cell in row for line in cell.split("\n")[1:] if delimiter in line]
    ends = {
        end.strip() for line in lines for end in line.split(delimiter)[:: line.count(delimiter)]
    }
    return bool(lines) and sum(cell.strip() in ends for other in rows for cell in other) > 1


def _are_cut(cells):
    """Whether texts hold the delimiter without quotes, so that rows differ in width."""
    widths = (cells != "").sum(axis=1)
    is_header = cells.head(MOST_HEADINGS).apply(_as_label).isin(LABEL_NAMES).any(axis=1)
    names_more = (widths.head(MOST_HEADINGS)[is_header] > 2).any()
    is_whole = widths.iloc[min(MOST_HEADINGS, len(cells) // 2) :] == cells.shape[1]
    return cells.shape[1] > 2 and is_whole.mean() < 0.9 and not names_more


def _rejoined(cells, delimiter):
    """The label is at one end of each row, and the rest is its text."""
    rows = [delimiter.join(row).rstrip(delimiter + " ") for row in cells.to_numpy()]
    first = pd.DataFrame([row.partition(delimiter)[::2] for row in rows], cells.index)
    last = pd.DataFrame([row.rpartition(delimiter)[::2] for row in rows], cells.index)
    label_is_first = _as_label(first[0]).nunique() <= _as_label(last[1]).nunique()
    pairs, label = (first, 0) if label_is_first else (last, 1)
    return pairs if _is_label_like(pairs[label]) else cells


def _as_label(column):
    """`Good.` is `good`, and a spreadsheet's `1.0` is `1`."""
    labels = column.str.normalize("NFKC").str.strip().str.rstrip(".").str.casefold()
    return labels.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)


def _is_label_like(column):
    labels = _as_label(column[column.str.strip() != ""])
    repeated = labels[labels.duplicated(keep=False)]
    is_short = labels.iloc[MOST_HEADINGS:].str.split().str.len().le(MOST_WORDS).all()
    is_number = labels.str.fullmatch(r"-?\d+[.,]\d+").any()
    return bool(len(repeated) >= len(column) / 2 and is_short and not is_number)


def _labelled(cells):
    label, text = _columns(cells)
    table = pd.DataFrame({"label": _as_label(cells[label]), "text": cells[text]})
    table = _without_headings(table)
    for column in table:
        if len(rows := table.index[table[column] == ""]):
            raise UnreadableError(f"row {rows[0]} has no {column}. Complete it or delete it.")
    is_total = ~table["label"].duplicated(keep=False) & ~table["text"].str.contains(r"[^\W\d]")
    if len(rows := table.index[is_total]):
        raise UnreadableError(_alone(rows[0], table["label"][rows[0]]))
    if table["label"].nunique() < 2:
        raise UnreadableError("it needs two classes or more.")
    return table


def _alone(row, label):
    return (
        f"row {row} alone has the label '{label}'. Delete it if it is a title or a total. If it is "
        "a header, call the columns `label` and `text`. If it is data, move it down."
    )


def _columns(cells):
    """Which holds the labels, and which the texts. A header settles it where the values don't."""
    top = cells.head(MOST_HEADINGS).apply(_as_label)
    lengths = cells.map(len).mean()
    named = [column for column in cells if top[column].isin(TEXT_NAMES).any()]
    labels = [c for c in cells if c != lengths.idxmax() and _is_label_like(cells[c])]
    labels = [c for c in labels if top[c].isin(LABEL_NAMES).any()] or labels
    if len(labels) != 1:
        which = " and ".join(str(column + 1) for column in labels)
        found = f"columns {which} could each hold" if labels else "no column holds"
        raise UnreadableError(f"{found} the labels. Name theirs `label` in a header row.")
    texts = [column for column in named if column not in labels] or [
        c for c in cells if c not in labels and lengths[c] > lengths.drop(labels).max() / 2
    ]
    if len(texts) != 1:
        which = " and ".join(str(column + 1) for column in texts)
        raise UnreadableError(
            f"columns {which} could each hold the texts. Name theirs `text` in a header row."
        )
    return labels[0], texts[0]


def _without_headings(table):
    """Titles and a header are the leading rows whose label no row of data has."""
    is_data = table.groupby("label")["text"].transform("nunique").gt(1) & (table != "").all(axis=1)
    count = is_data.head(MOST_HEADINGS + 1).argmax()
    above, data = table.iloc[:count], table.iloc[count:]
    for row, label, text in above.tail(1).itertuples():
        is_header = label in LABEL_NAMES or text.casefold() in TEXT_NAMES
        is_repeated = (table[["label", "text"]] == (label, text)).all(axis=1).sum() > 1
        is_title = row + 1 not in table.index  # An empty row follows it.
        if label and text and not (is_header or is_repeated or is_title):
            raise UnreadableError(_alone(row, label))
    # Files that were joined repeat their header.
    is_heading = pd.MultiIndex.from_frame(data).isin(pd.MultiIndex.from_frame(above))
    return data[~is_heading]
