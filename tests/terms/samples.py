"""Samples of values that are hard on streamed quantiles and polynomials."""

import numpy as np

RANDOM = np.random.default_rng(0)
SAMPLES = {
    "normal": RANDOM.normal(size=5001),
    "sorted and skewed": np.sort(RANDOM.lognormal(0, 2, 5000)),
    "far from zero": 1.7e9 + RANDOM.uniform(size=5000),
    "ties": RANDOM.integers(-5, 9, 5000) * -1.0,
    "half zeros": np.maximum(RANDOM.normal(size=5000), 0),
    "every size": RANDOM.normal(size=5000) * 10.0 ** RANDOM.integers(-100, 100, 5000),
}
