"""Comparative tables: what may be ranked, and how they are export_sample."""

import csv
import io
import zipfile

import numpy as np
import optreg
import pandas as pd
import pytest
from python_calamine import CalamineWorkbook

NAMES = ["<script>", "=1+1", "[kg]", "$a$_b", "a|b\\", "<r>x</r>", "@x", "http://a.b", "°C"]


@pytest.fixture
def export_sample(tmp_path):
    values = [-0.1 - 1e-15, np.nan, np.inf, *range(6)]
    table = pd.DataFrame({"=A1": values, "terms": [("-a", "b")] * 9}, pd.Index(NAMES, name="name"))

    def export_as(suffix):
        optreg.export_table(table, tmp_path / f"table{suffix}", notes=["=2+2 & 5%"])
        return tmp_path / f"table{suffix}"

    return export_as


def test_export_table_csv_keeps_digits_and_escapes_formulas(export_sample):
    header, *rows = csv.reader(export_sample(".csv").read_text("utf-8-sig").splitlines())
    assert header == ["name", "'=A1", "terms"]
    assert [row[0] for row in rows] == [f"'{n}" if n[0] in "=@" else n for n in NAMES]
    assert [row[1] for row in rows[:3]] == [repr(-0.1 - 1e-15), "", "inf"]
    assert rows[0][2] == "'-a, b"


def test_export_table_csv_round_trips_exactly(tmp_path):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=200) * 10.0 ** rng.integers(-300, 300, 200)
    numbers[:4] = np.nan, -np.inf, 0, 1e16
    texts = rng.choice(['a "b"', "c,d", "e\nf", "null"], 200)
    table = pd.DataFrame({"x": numbers, "k": range(200), "t,": texts, "b": numbers > 0})
    for part in (table, table[["x"]], table[:0].astype(object)):
        optreg.export_table(part, path := tmp_path / "table.csv")
        actual = pd.read_csv(path, keep_default_na=False, na_values="")
        pd.testing.assert_frame_equal(actual, part, check_exact=True)


def test_export_table_xlsx_holds_only_text_and_numbers(export_sample):
    path = export_sample(".XLSX")
    with CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes())) as book:
        header, *rows = book.get_sheet_by_name("Table", load_merged_cells=False).to_python()
        assert book.get_sheet_by_name("Notes", load_merged_cells=False).to_python() == [
            ["=2+2 & 5%"]
        ]
    assert header == ["name", "=A1", "terms"]
    assert [row[0].strip() for row in rows] == NAMES
    assert [row[1] for row in rows[:4]] == [pytest.approx(-0.1 - 1e-15, rel=1e-15), "", "inf", 0]
    with zipfile.ZipFile(path) as archive:
        sheet = archive.read("xl/worksheets/sheet1.xml")
    assert b"<f>" not in sheet
    assert b"hyperlink" not in sheet


def test_export_table_markdown_renders_names_literally(export_sample):
    parser = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table")
    cells = [
        t.children for t in parser.parse(export_sample(".md").read_text("utf-8")) if t.children
    ]
    assert all(len(cell) == 1 and cell[0].type == "text" for cell in cells)
    assert [cell[0].content for cell in cells[3:-1:3]] == NAMES


def test_export_table_latex_escapes_special_characters(export_sample):
    lines = export_sample(".tex").read_text("utf-8").splitlines()
    assert lines[0] == r"\begin{tabular}{lrl}"
    assert [line.partition(" & ")[0] for line in lines[4:9]] == [
        *(r"\textless{}script\textgreater{}", "=1+1", "{}[kg]", r"\$a\$\_b"),
        r"a\textbar{}b\textbackslash{}",
    ]
    assert lines[-1] == r"=2+2 \& 5\%"


def test_export_table_takes_a_string_as_one_note(tmp_path):
    path = tmp_path / "table.md"
    optreg.export_table(pd.DataFrame({"x": [1]}), path, notes="All batches.")
    assert path.read_text().endswith("| 1 |\n\nAll batches.\n")
