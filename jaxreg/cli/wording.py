"""The library's messages, with their cures as they are typed on the command line."""

import re

_REWORDED = {
    r"family='(\w+)'": r"--family \1",
    r"covariance='(\w+)'": r"--covariance \1",
    r"\bcovariance must be": "--covariance must be",
    r"Use jaxreg.resample, or fit with the L2 penalty": "Pass --penalty l2, or use jaxreg.resample",
    r"A model file holds no code": "A --formula runs no code",
    r"Pass offset= beside the formula": "Pass --exposure",
    r"cv='loo'": "--folds loo",
    r"relax=True": "--relax",
    r"scale_lam=True": "--scale-lam",
    r"so it takes no Stream or mesh\. .*": "so leave out --stream.",
    r"Lower cv\b": "Lower --folds",
    r"\bcv must be": "--folds must be",
    r"\brule must be": "--rule must be",
    r"With groups,": "With --groups,",
    r"Try standardize=True": "Leave out --no-standardize",
    r"Raise lam or max_steps": "Raise --lam or --max-steps",
    r"Raise lam or drop columns": "Raise --lam, or --drop columns",
    r"Raise lam above 0 and .*": "Raise --lam above 0, or pass them to --drop.",
    r"Pass (larger|smaller) lams: they may": r"A \1 --lam may",
    r"Drop each such column": "Pass each such column to --drop",
    r"give it a categorical type": "pass it to --categorical",
    r"to a categorical type if": "pass it to --categorical if",
    r", a function, or a scikit-learn scorer or its name": ", or the name of a scikit-learn scorer",
    r"Pass X as a Stream.*|or pass a Stream\.": "Pass --stream.",
    r"\blam must be finite": "--lam must be finite",
    r"\bweights holds": "The --weights column holds",
    r"(^|(?<=[ (]))y (?=holds|is|looks|has|to be|mixes)": "the target ",
}


def for_the_command_line(message: str) -> str:
    for pattern, replacement in _REWORDED.items():
        message = re.sub(pattern, replacement, message)
    # Rows are counted from 0 in Python, and from 1 by everyone else.
    return re.sub(r" at row (\d+)", lambda found: f" at data row {int(found[1]) + 1}", message)
