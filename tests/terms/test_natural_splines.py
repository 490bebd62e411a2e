import numpy as np
import pytest

from lit_linreg.engine.terms import natural_splines
from lit_linreg.engine.terms.natural_splines import Quantiles, knot_probabilities
from tests.support import close
from tests.terms.samples import SAMPLES


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("bins", [64, 2**17])
def test_quantiles_are_exact_in_any_memory(name, bins, monkeypatch):
    monkeypatch.setattr(natural_splines, "MAX_BINS", bins)
    found = Quantiles(knot_probabilities(7))
    passes = 0
    done = False
    while not done:
        for piece in np.array_split(SAMPLES[name], 37):
            found.update(piece)
        done = found.end_pass()
        passes += 1
    close(found.values, np.quantile(SAMPLES[name], knot_probabilities(7)), 1e-13)
    assert passes <= (1 if bins > 5001 else 8)
