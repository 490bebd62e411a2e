"""`fit` and `predict` answer arguments of the wrong type or order with an `InputError`."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from lit_linreg import FitWarning, InputError, fit
from tests.support import close, houses

FRAME = houses()


@pytest.fixture(scope="module")
def model():
    return fit(FRAME, "price ~ area + district")


@pytest.mark.parametrize("target", ["price ~ area", "price"])
@pytest.mark.parametrize("frame", [FRAME, pl.DataFrame({"area": [1.0], "price": [2.0]})])
def test_the_target_before_the_frame(target, frame):
    with pytest.raises(InputError, match=f"table first.*fit\\(data, '{target}'\\)"):
        fit(target, frame)


def test_a_formula_before_a_path_and_values_after_one():
    FRAME.to_csv("t~1.csv", index=False)
    with pytest.raises(InputError, match="table first"):
        fit("price ~ area", Path("t~1.csv"))
    with pytest.raises(InputError, match="name the column to predict"):
        fit("t~1.csv", FRAME.price)
    assert fit("t~*.csv", "price ~ area").results.terms == ["area"]


@pytest.mark.parametrize("interval", ["confidence", "0.95", True, [0.9], np.array([0.9, 0.95])])
def test_an_interval_that_is_no_level(model, interval):
    with pytest.raises(
        InputError, match=r"interval= must be a level between 0 and 1, such as 0\.95"
    ):
        model.predict(FRAME, interval=interval)


@pytest.mark.parametrize("level", [np.float32(0.5), np.array(0.5), torch.tensor(0.5)])
def test_a_level_may_be_any_kind_of_number(model, level):
    close(model.predict(FRAME, interval=level), model.predict(FRAME, interval=0.5), 1e-7)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cache_dir", 3),
        ("columns", 3.5),
        ("encoding", None),
        ("escape", True),
        ("memory_mb", "100"),
        ("na_values", len),
        ("sample_weight", 1.5),
        ("seed", "0"),
        ("separator", 9),
        ("skip_rows", "2"),
        ("test_fraction", "20%"),
    ],
)
def test_an_option_of_the_wrong_type(model, name, value):
    for call in (model.predict, model.to_terms, lambda data, **given: fit(data, "price", **given)):
        with pytest.raises(InputError, match=f"^{name}= takes .*, not "):
            call(FRAME, **{name: value})


def test_an_unknown_option(model):
    message = "predict has no option intervals=. Did you mean interval=?"
    with pytest.raises(InputError, match=re.escape(message)):
        model.predict(FRAME, intervals=0.9)
    with pytest.raises(InputError, match="to_terms has no option path="):
        model.to_terms(FRAME, path="t.csv")


def test_rows_that_are_ragged_complex_or_sparse(model):
    with pytest.raises(InputError, match="same length"):
        model.predict({"area": [1000, 1200], "district": ["North"] * 3})
    plane = fit(np.array([[0, 0], [1, 0], [0, 1], [1, 1]]), np.array([1, 3, 4, 6]))
    with pytest.raises(InputError, match="same length"):
        plane.predict([[1, 2], [3]])
    with pytest.raises(InputError, match="not complex"):
        plane.predict(np.array([[1j, 1]]))
    close(plane.predict(torch.eye(2).to_sparse()), [[3], [4]])


@pytest.mark.parametrize(
    "option",
    [{"where": "area > 1000"}, {"features": "rooms"}, {"sample_weight": "w"}, {"test_fraction": 0}],
)
def test_an_option_that_only_shapes_a_fit_is_not_ignored_in_silence(option):
    frame = houses()
    model = fit(frame, "price ~ area", test_fraction=0)
    for use in (model.predict, model.to_terms):
        with pytest.warns(FitWarning, match=f"{use.__name__} ignores {min(option)}=") as caught:
            assert use(frame, **option).equals(use(frame))
        assert caught[0].filename == __file__
