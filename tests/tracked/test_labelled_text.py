"""The experiments read a table of texts alike, however it was saved."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments import labelled_text

pytestmark = pytest.mark.once

ROWS = [
    ("good", "A warm, funny film; see it twice"),
    ("bad", 'They call it "bold", and it is only loud'),
    ("good", "The café scenes alone are worth it"),
    ("bad", "Far too long"),
    ("good", "NA"),
    ("bad", "Dull, slow, and badly lit"),
    ("good", "It earns every minute"),
    ("bad", "Nothing happens for two hours"),
]
EXPECTED = ([text for _, text in ROWS], [1, 0] * 4, ["bad", "good"])


def read(content, encoding="utf-8"):
    Path("texts.csv").write_bytes(content.encode(encoding))
    texts, labels, classes = labelled_text.read(Path("texts.csv"))
    return texts, labels.tolist(), classes


@settings(max_examples=120)
@given(
    delimiter=st.sampled_from("\t,;"),
    is_quoted=st.booleans(),
    order=st.sampled_from([1, -1]),
    header=st.sampled_from([None, ("label", "text"), ("Sentiment", "Review text")]),
    title=st.sampled_from(["", "Film reviews\n", "Reviews, March\n\n"]),
    cases=st.lists(st.sampled_from([str, str.title, str.upper, " {} ".format]), min_size=8),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_way_of_saving_gives_the_same_table(
    delimiter, is_quoted, order, header, title, cases, ending, encoding
):
    rows = [(case(label), text) for case, (label, text) in zip(cases, ROWS, strict=False)]
    rows = [row[::order] for row in [header] * bool(header) + rows]
    file = io.StringIO()
    if is_quoted:
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    else:
        file.writelines(delimiter.join(row) + "\n" for row in rows)
    assert read((title + file.getvalue()).replace("\n", ending), encoding) == EXPECTED


def table(*columns, header=None):
    return "\n".join(map("\t".join, [header] * bool(header) + list(zip(*columns, strict=True))))


LABELS, TEXTS = zip(*ROWS, strict=True)
SOURCES = ["web", "web", "print", "print"] * 2


@pytest.mark.parametrize(
    "content",
    [
        table(map(str, range(8)), TEXTS, LABELS, header=["", "text", "label"]),
        table(TEXTS, LABELS, SOURCES, header=["text", "label", "source"]),
        "\n\n".join(table(LABELS[i:j], TEXTS[i:j], header="ab") for i, j in [(0, 4), (4, 8)]),
    ],
    ids=["an index", "a further column", "two files joined"],
)
def test_other_columns_and_repeated_headers_are_left_out(content):
    assert read(content) == EXPECTED


def test_labels_that_only_look_different_are_one_class():
    labels = ["Good.", "1.0", "ｇｏｏｄ", "1", "GOOD", "1,0", "good", "1"]
    assert read(table(labels, TEXTS))[1:] == ([1, 0] * 4, ["1", "good"])


def test_one_row_in_another_encoding_garbles_no_other():
    rows = table(LABELS, TEXTS).encode() + "\nbad\tA naïve plot".encode("cp1252")
    assert read(rows.decode("latin-1"), "latin-1")[0] == [*TEXTS, "A naïve plot"]


def test_a_quoted_text_may_have_several_lines():
    texts = ['"One line,\nand another"', *TEXTS[2:3] * 7]
    assert (
        read(table(LABELS, [f"{t}{'!' * n}" for n, t in enumerate(texts)]))[0][0]
        == "One line, and another"
    )


def test_a_quote_that_never_closes_swallows_no_rows():
    assert len(read(table(LABELS, ['"Bold, they say', *TEXTS[1:]]))[0]) == len(ROWS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (" \n\n", "empty"),
        ("label,text\n", "no column of labels"),
        ("\n".join(TEXTS), "no column of labels"),
        (table(["good"] * 8, TEXTS), "two classes"),
        (table(TEXTS, LABELS, SOURCES), "columns 2 and 3 could each hold the labels"),
        (table(LABELS, TEXTS, TEXTS[::-1]), "columns 2 and 3 could each hold the texts"),
        (table([*LABELS[:6], "", "bad"], TEXTS), "row 7 has no label"),
        (table(["odd", *LABELS[1:]], TEXTS), "row 1 alone has the label 'odd'"),
        (table(["odd", *LABELS], ["Short", *TEXTS]), "row 1 alone has the label 'odd'"),
        (table([*LABELS, "Total"], [*TEXTS, "8"]), "row 9 alone has the label 'total'"),
        (
            table(LABELS * 2, ["Fine", '"It opens', "and goes on", 'and closes"', *"abcdefghijkl"]),
            "a quotation that opens in row 2",
        ),
    ],
)
def test_an_ambiguous_or_empty_file_is_refused_with_the_cause(content, cause):
    with pytest.raises(SystemExit, match=f"texts.csv: .*{cause}"):
        read(content)
