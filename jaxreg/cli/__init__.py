"""The `jaxreg` command, which fits models to tables in files and applies them to other files.

`jaxreg/__main__.py` starts the command, and prints its errors and warnings. `interrupts.py` handles
Ctrl-C for it. `app.py` declares the commands and their options, and hands each command to the `run`
function of one module:

    jaxreg fit       fitting.py
    jaxreg predict   predicting.py
    jaxreg score     scoring.py
    jaxreg show      showing.py
    jaxreg demo      tour.py

`workflows/` and `model/` do the statistical work. Most of the code here decides what a file's
columns and rows mean. A file is queried through DuckDB (see `tables/files/table_file.py`), so a
column is passed around as an SQL expression, and a choice of rows as an SQL condition. The values
themselves are fetched last, and can therefore be streamed.

    Reading any file
        reading.py          opens it, and interprets the options that name columns
        rows.py             tells rows of data from footnotes and section titles
        labels.py           merges the spellings of a label, such as "Sun" and "sun"
        formulas.py         lists the columns that a formula names

    Reading the file that a model is fitted to
        columns.py          gives each column its role and its type
        family.py           infers the family from the target
        training_table.py   calls those two, chooses the rows, and fetches X and y

    Reading a file for a saved model
        new_tables.py       reads it in the way that the training file was read

    Output
        report.py           summaries, JSON, notes and pictures
        writing.py          tables of predictions

JAX takes seconds to import, and `jaxreg --help` must not wait for it. So this file imports nothing,
and `app.py` imports a command's module only when that command runs.
"""
