"""Numbers, missing values, codes and dates."""

import io

import optreg
import pandas as pd
import pytest
from file_samples import (
    CLEAN,
    CSV,
    EUROPEAN,
    NAN,
    UNTIDY,
    assert_same_table,
    read_content,
)

pytestmark = pytest.mark.usefixtures("each_parser")


@pytest.mark.parametrize("spelling", ["", "NA", "n/a", " NaN ", "None", "-", ".", "#DIV/0!", "?"])
@pytest.mark.parametrize("text", [CSV, EUROPEAN])
def test_read_table_recognizes_missing_numbers(text, spelling):
    frame = read_content(text.replace("31", spelling))
    assert_same_table(frame, CLEAN.assign(runs=[12, 7, NAN, 18, 9, 22]))


def test_read_table_distinguishes_missing_text_from_levels():
    def read_levels(*cells, **options):
        return (
            read_content("k,y\n" + "".join(f"{c},1\n" for c in cells), **options)
            .k.fillna("∅")
            .tolist()
        )

    assert read_levels("mild", "None", "NA", "#N/A", "") == ["mild", "None", "∅", "∅", "∅"]
    assert read_levels("EU", "NA", "APAC") == ["EU", "NA", "APAC"]
    assert read_levels("None", "None") == ["None", "None"]
    assert read_levels("mild", "NA", missing=[]) == ["mild", "NA"]
    assert read_levels("EU", "NA", missing="NA") == ["EU", "∅"]
    assert_same_table(
        read_content("x,y\n-999.0,1\n2,lost\n", missing=[-999, "lost"]),
        {"x": [NAN, 2], "y": [1, NAN]},
    )


@pytest.mark.parametrize("kind", ["tabs", "decimal commas", "thousands points", "currency"])
@pytest.mark.parametrize("row", [0, 2, 5])
def test_read_table_defers_the_error_for_a_word_among_numbers(kind, row):
    separator = {"tabs": "\t", "currency": ","}.get(kind, ";")
    cells = pd.read_csv(io.StringIO(UNTIDY[kind]), sep=separator, dtype=str)
    cells.loc[row, "feed"] = "broken"
    frame = read_content(cells.to_csv(sep=separator, index=False))
    assert (
        f"Column 'feed' is numeric except for 'broken' in line {row + 2}." in frame.attrs["notes"]
    )
    with pytest.raises(optreg.DataError, match=f"'feed' .* 'broken' in row {row + 1}"):
        optreg.fit(frame, "runs")
    assert optreg.fit(frame, "runs", predictors=["drift"]).n == 6


@pytest.mark.parametrize(
    "cell", ["1,23.5", "1.013,25", "12,34,5", "1 23", "--5", "(5", "5 g", "10²"]
)
def test_read_table_keeps_malformed_numbers_as_text(cell):
    assert read_content(CSV.replace("640.5", f'"{cell}"')).feed[4] == cell


def test_read_table_converts_serial_dates():
    frame = read_content("date,load\n45292,45292\n45293.5,45293\n")
    assert frame.date.tolist() == [pd.Timestamp("2024-01-01"), pd.Timestamp("2024-01-02 12:00")]
    assert frame.load.tolist() == [45292, 45293]


@pytest.mark.parametrize("copies", [3, 3000])
@pytest.mark.parametrize(("separator", "mark"), [",.", ";,"])
def test_read_table_prevents_merged_codes_from_becoming_one_level(copies, separator, mark):
    rows = [f"{code}{separator}{i % 7}" for i, code in enumerate(["1.1", "1.2"] * copies)]
    rows += [f"1.10{separator}{y}" for y in (20, 21)]
    text = "\n".join([f"part{separator}y", *rows]).replace(".", mark)
    frame = read_content(text)
    assert "Read 1.1 and 1.10 in column 'part' as one number" in frame.attrs["notes"][0]
    assert optreg.fit(frame, "y").terms == ("part",)
    for use in (
        lambda: optreg.fit(frame[1:], formula="y ~ C(part)"),
        lambda: optreg.fit(frame.astype({"part": "category"}), "y"),
        lambda: optreg.search(frame, "y", factors="part"),
    ):
        with pytest.raises(optreg.DataError, match=r"Read the file with factors=\['part'\]"):
            use()
    model = optreg.fit(read_content(text, factors="part"), formula="y ~ C(part)")
    assert set(model.levels["part"]) == {"1.1", "1.10", "1.2"}
