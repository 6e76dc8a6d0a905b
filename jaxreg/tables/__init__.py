"""Tables as the numeric matrix X that a regression needs.

The folder has three parts. The second and third build on the first, and not on each other.

1. The modules here turn a data frame (pandas, polars or Arrow) into a matrix. A column of numbers
   or dates becomes one feature, and a column of labels becomes an indicator for each of its levels.

       frames.py    reads the columns of any frame as floats or as labels
       survey.py    learns from the training rows each column's kind, levels and mean
       schema.py    holds what was learned, and encodes training rows and new rows alike
       matrix.py    assembles the encoded columns into a dense or a sparse matrix
       suspects.py  refuses a row of totals, and a column of row numbers
       labels.py    decides when two spellings are the same label
       patterns.py  recognizes text that stands for a number, a spreadsheet's error or a total
       text.py      puts users' text safely into messages, and replaces files atomically

2. `formulas/` builds the features from a formula such as "y ~ bs(age, df=4) + region:income".

3. `files/` reads CSV, Parquet and spreadsheet files into frames, for the command line.

`data`, `model` and `workflows` use the first two parts to fit and predict. `cli` uses all three.

Throughout the folder, a "gap" is a missing value. `schema.py` defines the other recurring words.
"""
