"""Read a table of observations from a text file, a workbook or a Parquet file.

`reader` has the public functions, and drives these stages:

1. `dialect` detects the encoding and the separator of a text file.
2. `layout` finds the header among the first rows.
3. `delimited` or `excel` splits the rows below the header into batches of `cells`.
4. `summary_rows` skips the rows that are not observations.
5. `columns` infers the type of each column, and builds the data frame.
"""
