"""One table in many untidy text formats, and helpers that read it."""

import io

import numpy as np
import optreg
import pandas as pd

NAN = np.nan
CLEAN = pd.DataFrame(
    {
        "site": ["east", "west", "east", "north", "west", "north"],
        "feed": [1234.5, 987.25, 2100.0, 15020.75, 640.5, 1800.25],
        "drift": [-0.5, 1.25, -2.0, 0.75, 3.5, -1.25],
        "runs": [12, 7, 31, 18, 9, 22],
    }
)
CSV = CLEAN.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = CSV.splitlines()
BODY = "\n".join(ROWS) + "\n"
EUROPEAN = CLEAN.to_csv(index=False, sep=";", decimal=",", lineterminator="\n")


def read_content(text, **options):
    return optreg.read_table(
        io.BytesIO(text if isinstance(text, bytes) else text.encode()), **options
    )


def assert_same_table(frame, expected):
    pd.testing.assert_frame_equal(
        frame.reset_index(drop=True), pd.DataFrame(expected), check_dtype=False, check_exact=True
    )


def format_csv(style, separator):
    return CLEAN.assign(feed=CLEAN.feed.map(style), drift=CLEAN.drift.map(style)).to_csv(
        index=False, sep=separator
    )


def insert_line(line, at=3):
    return "\n".join([HEADER, *ROWS[:at], line, *ROWS[at:]]) + "\n"


SWAP_MARKS = str.maketrans(",.", ".,")
UNTIDY = {
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", "|"),
    "markdown": "".join(
        f"| {x.replace(',', ' | ')} |\n" for x in [HEADER, "---,---,--:,---", *ROWS]
    ),
    "spaces": CSV.replace(",", " "),
    "aligned": CLEAN.to_string(index=False),
    "aligned, decimal commas": CLEAN.to_string(index=False, decimal=","),
    "aligned, title": "Trial 7 of the plant\n\n"
    + CLEAN.to_string(index=False)
    + "\n\nEnd of run\n",
    "aligned, index": CLEAN.to_string(),
    "padded": CSV.replace(",", " , "),
    "quoted": CLEAN.to_csv(index=False, quoting=1),
    "single quotes": CLEAN.to_csv(index=False, quoting=2, quotechar="'"),
    "decimal commas": EUROPEAN,
    "decimal commas, tabs": EUROPEAN.replace(";", "\t"),
    "decimal commas, quoted": CLEAN.to_csv(index=False, decimal=","),
    "decimal commas, title": "Plant A, March\n" + EUROPEAN + "Source: lab, week 2\n",
    "thousands commas": format_csv("{:,}".format, ","),
    "thousands points": format_csv(lambda x: f"{x:,}".translate(SWAP_MARKS), ";"),
    "thousands spaces": format_csv(
        lambda x: f"{x:,}".translate(SWAP_MARKS).replace(".", "\xa0"), ";"
    ),
    "thousands apostrophes": format_csv(lambda x: f"{x:,}".replace(",", "'"), ";"),
    "Unicode minus": CSV.replace("-", "−"),
    "brackets": format_csv(lambda x: f"({-x})" if x < 0 else x, ","),
    "trailing minus": format_csv(lambda x: f"{-x}-" if x < 0 else x, ","),
    "currency": format_csv(lambda x: f"{'-' * (x < 0)}${abs(x):,.2f}", ","),
    "unit in each cell": format_csv("{} kg".format, ","),
    "Fortran exponents": format_csv(lambda x: f"{x:.8E}".replace("E", "D"), " "),
    "CR": CSV.replace("\n", "\r"),
    "CR CR LF": CSV.replace("\n", "\r\r\n"),
    "BOM": CSV.encode("utf-8-sig"),
    "UTF-16": CSV.replace(",", "\t").encode("utf-16"),
    "UTF-16 without BOM": CSV.encode("utf-16-be"),
    "sep line": "sep=;\n" + EUROPEAN,
    "title": "Trial 7\n\n" + CSV,
    "padded title": "Trial 7,,,\n,,,\n" + CSV,
    "long preamble": "".join(f"Setting {i},{i}\n" for i in range(40)) + CSV,
    "comments": "# made, by, some, logger\n# 2024\n" + insert_line("# pump replaced, twice"),
    "group names": "Where,Inputs,,Count\n" + CSV,
    "repeated group names": "Where,Inputs,Inputs,Inputs\n" + CSV,
    "units": f"{HEADER}\n,kg/h,°C,-\n{BODY}",
    "unknown units": f"{HEADER}\nname,sacks,notches,batches\n{BODY}",
    "empty rows": insert_line(",,,\n  \n") + "\n,,,\n",
    "empty columns": "".join(f",{line},,\n" for line in [HEADER, *ROWS]),
    "separator ends rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "names again": insert_line(HEADER),
    "code fence": f"```csv\n{CSV}```\n",
    "footnotes": CSV + "\n* estimated\nExported by,Ann\n",
    "padded footnote": CSV + "Source: the lab,,,\n",
    "totals": CSV + "Total,21783.25,1.75,99\n",
    "rounded totals": CSV + "TOTAL:,21783,,99\nChecked by Ann\n",
    "totals without a label": CSV + ",21783.25,1.75,99\n",
    "totals in Finnish": CSV + "Yhteensä,21783.25,1.75,99\n",
    "one total": CSV + ",,,99\n",
    "totals first": f"{HEADER}\nTotal,21783.25,1.75,99\n{BODY}",
    "subtotals": insert_line("Subtotal,4321.75,-1.25,50")
    + "Subtotal,17461.5,3,49\nGrand total,21783.25,1.75,99\n",
    "statistics": CSV + "Mean,3630.5,0.29,16.5\nSD,5605.8,1.96,9.1\nMax,15020.75,3.5,31\n",
    "pandas index": CLEAN.to_csv(),
    "R row names": HEADER.replace(",", " ")
    + "".join(f'\n"{i}" {row.replace(",", " ")}' for i, row in enumerate(ROWS, 1)),
}
