"""Features from a formula in the style of R, such as "y ~ bs(age, df=4) + region:log(income)".

The formulaic library parses a formula and evaluates it. This package adds what a fitted model needs
beyond that: the same features for new rows, a form that can be saved without saving code, and
errors for formulas that would run but do not mean what they seem to.

A formula is a sum of terms, and a term is a product of factors. Above, `region:log(income)` is a
term with the factors `region` and `log(income)`. Each term makes one or more features.

Reading a formula:

    formula.py      `Formula`: the parsed terms, and the columns that they use
    operators.py    accepts R's spellings, and refuses operators that were meant as arithmetic
    expressions.py  finds the columns and functions in a factor, and gives columns safe aliases
    safety.py       decides whether a factor from a model file or --formula is safe to evaluate

Making its features:

    schema.py       `FormulaSchema`: the entry point, which learns from and encodes a frame
    rewriting.py    turns a factor into the code that is run
    evaluation.py   runs that code through formulaic
    transforms.py   the functions that a formula may call
    monotone.py     the monotone splines among those
    state.py        stores what the transforms learned, such as knots, in JSON's types
    unseen.py       gives a label that was unseen in training the average of the levels
    pitfalls.py     refuses terms that are probably mistakes, judging by the data

When a model is fitted, `data/by_formula.py` parses the formula, checks it, and learns its schema.
"""
