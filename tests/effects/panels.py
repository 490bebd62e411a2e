import numpy as np
import pandas as pd


def panel(rows=300, workers=40, firms=9, seed=0):
    """Return a panel of workers, firms and years, whose terms are correlated with the effects."""
    random = np.random.default_rng(seed)
    worker = random.integers(0, workers, rows)
    firm = random.integers(0, firms, rows)
    year = random.integers(2001, 2006, rows)
    ability = random.normal(size=workers)[worker]
    pay = random.normal(size=firms)[firm]
    x = ability + random.normal(size=rows)
    z = 1000 + pay + random.normal(size=rows)
    y = 2 * x - z + 3 * ability + pay + year / 5 + random.normal(size=rows)
    columns = {"worker": worker, "firm": [f"f{each}" for each in firm], "year": year}
    return pd.DataFrame(
        columns | {"x": x, "z": z, "w": random.uniform(0.5, 2, rows), "region": worker % 7, "y": y}
    )


def divided():
    """Return a panel with two connected sets, because odd and even workers share no firm.

    The effects explain the column `born`. Together with x and z, they also explain `mix`.
    """
    frame = panel()
    frame["firm"] += (frame.worker % 2).astype(str)
    return frame.eval("born = 1950 + worker * 0.37").eval("mix = x - z / 3 + born")


def ring(workers, firms, years=4, reach=1, seed=0):
    """Return a weakly connected panel, in which a few workers move to a neighbouring firm."""
    random = np.random.default_rng(seed)
    moves = random.integers(-reach, reach + 1, (workers, years))
    firm = (random.integers(0, firms, (workers, 1)) + moves.cumsum(1)).ravel() % firms
    worker = np.repeat(np.arange(workers), years)
    x = np.sin(firm * 2 * np.pi / firms) + random.normal(size=len(firm))
    y = x + 5 * np.cos(firm * 2 * np.pi / firms) + np.sin(worker) + random.normal(size=len(firm))
    return pd.DataFrame({"worker": worker, "firm": firm, "x": x, "y": y})
