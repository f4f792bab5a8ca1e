"""Rows that resemble totals, statistics or footnotes."""

import optreg
import pytest
from file_samples import CSV, read_content

pytestmark = pytest.mark.usefixtures("each_parser")


@pytest.mark.parametrize("label", ["Total", "Max", "average", "Sum", "N"])
def test_read_table_keeps_observation_labelled_like_a_statistic(label):
    assert len(read_content(CSV + f"{label},1500,0.5,14\n")) == 7


def test_read_table_keeps_levels_that_match_aggregates_by_chance():
    assert len(read_content("k,x,y\n" + "Shell,1,0\nTotal,1,0\n" * 4)) == 8
    assert len(read_content("k,y\nmin,1\nmid,9\nmid,4\nmax,9\nmin,2\nmax,5\n")) == 6
    assert len(read_content("k,age\nAnn,31\nBob,45\nCy,28\nMax,45\n")) == 4


def test_read_table_keeps_sparse_last_row():
    assert len(read_content(CSV + "\nwest,,,3\n")) == len(read_content(CSV + "south,,,\n")) == 7


def test_read_table_requires_totals_option_for_ambiguous_total():
    text = CSV + "Total,30000,9,120\n"
    with pytest.raises(optreg.DataError, match=r"line 8 .*totals='drop'"):
        read_content(text)
    assert (len(read_content(text, totals="drop")), len(read_content(text, totals="keep"))) == (
        6,
        7,
    )
