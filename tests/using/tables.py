import numpy as np
import pandas as pd


def policies(m=600, seed=0):
    """The commonest area is B, and most are not young."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.uniform(20, 80, m), "years": rng.uniform(0.2, 2, m)})
    frame["area"] = rng.choice(list("ABC"), m, p=[0.2, 0.5, 0.3])
    frame["young"], frame["shift"] = 1 * (rng.random(m) < 0.3), rng.normal(0, 0.1, m)
    rate = np.exp(1 - frame.age / 40 + 0.5 * (frame.area == "A") + 0.4 * frame.young)
    frame["claims"] = rng.poisson(rate * frame.years)
    frame["any"], frame["cost"] = 1 * (frame.claims > 0), rng.gamma(3, 100 * rate)
    return frame
