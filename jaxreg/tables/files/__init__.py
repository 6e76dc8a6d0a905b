"""The command line's reader of CSV, TSV, Parquet and spreadsheet files, as people save them.

Such a file may have a title above its header, footnotes below its rows, decimal commas, currency
signs and dates in many formats. The reader turns it into Arrow tables with typed columns, which the
rest of `tables` treats as any other frame. It infers the encoding, the separator and the header.
Where a number or a date is in real doubt, as 1,250 or 01/02/2024 may be, it raises an error that
names the option which settles the matter. A "gap" is a missing value.

`table_file.TableFile` is the entry point. It works in two stages.

First, Python splits the file into text cells. A Parquet file skips this stage.

    staging.py     runs this stage, and writes the cells to a temporary Parquet file
    delimited.py   reads a text file, after finding its encoding and separator
    workbooks.py   reads one sheet of a workbook
    header.py      finds the header among the first rows, and names the columns
    footnotes.py   keeps the pieces of a footnote from passing for data

Second, DuckDB queries the Parquet file. Each column becomes an SQL expression that gives it a type.

    table_file.py  runs the queries, and yields the typed rows
    cells.py       `Spelling`: how the file writes gaps and numbers, and each column's type
    dates.py       dates, times of day and durations
    amounts.py     percentages, money and thousands separators
    sql.py         quoting, and the smallest pieces of SQL
"""
