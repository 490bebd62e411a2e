"""With absorbed effects, `predict` warns of new rows that the training rows do not determine."""

import warnings

import numpy as np
import pandas as pd
import pytest

from lit_linreg import FitWarning, LinearRegression, Table
from tests.effects.panels import divided, ring
from tests.formulas.test_fitting import fit, quietly
from tests.support import notes, trainer


def warns(model, rows):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.predict(rows)
    return any("not trained on similar rows" in str(each.message) for each in caught)


def determined(frame, new, terms, absorbed):
    """Return whether each new row, with its dummies, is a combination of the training rows."""
    both = pd.concat([frame, new])
    dummies = pd.get_dummies(both[absorbed].astype(str), dtype=float)
    design = np.column_stack([both[terms] - frame[terms].mean(), dummies])
    old = design[: len(frame)]
    rows = design[len(frame) :]
    left = rows - rows @ np.linalg.pinv(old, rcond=1e-10) @ old
    return (np.abs(left).max(1) < 1e-8).tolist()


@pytest.mark.parametrize(
    "absorbed", [["worker"], ["firm", "worker"], ["region", "worker"], ["year", "worker", "firm"]]
)
@pytest.mark.parametrize("options", [{}, {"ridge": 2.0, "sample_weight": "w"}])
def test_it_warns_of_just_the_rows_that_are_not_determined(absorbed, options):
    frame = divided()
    terms = ["x", "z", "born", "mix"]
    model = fit(frame, "y", features=terms, absorb=absorbed, **options)
    old = frame[:3]
    others = frame[3:6].reset_index()
    swapped = [old.assign(**{name: others[name]}) for name in [*terms, *absorbed]]
    moved = old.assign(x=old.x + 1, mix=old.mix + 1)
    cancelling = old.assign(born=old.born + 1, mix=old.mix - 1)
    new = pd.concat([old, moved, cancelling, *swapped], ignore_index=True)
    expected = determined(frame, new, terms, absorbed)
    assert 6 <= sum(expected) < len(new)
    assert [not warns(model, new[row : row + 1]) for row in range(len(new))] == expected


def test_new_pairs_far_apart_on_a_ring_are_determined():
    tied = "tied = 1.7e9 + 1e5 * sin(firm) + worker - 3 * x"
    frame = ring(workers=6000, firms=600).eval(tied)
    model = fit(frame, "y ~ x + tied | worker + firm")
    assert model.results.aliased == ["tied"]
    assert "effects_disconnected" not in notes(model.results)
    new = frame.assign(firm=(frame.firm + 300) % 600)
    assert warns(model, new)
    assert not warns(model, new.eval(tied))


def test_unseen_levels_and_gaps_have_only_their_own_warnings():
    frame = divided()
    model = fit(frame, "y ~ x + born | worker + firm")
    assert not warns(model, frame.assign(worker=99))
    assert not warns(model, frame.assign(firm="new"))
    assert not warns(model, frame.assign(firm="f10", x=frame.x.where(frame.worker % 2 == 0)))


def test_a_checkpoint_counts_the_rows_and_names_the_causes(tmp_path):
    frame = divided()
    stock = trainer()
    # The held-out workers make the table's codes differ from the model's.
    split = {"split": "group", "split_by": "worker", "test_fraction": 0.2}
    data = Table(frame, formula="y ~ x + z + born + mix | worker + firm", **split)
    quietly(stock.fit, LinearRegression(solver="analytic"), data)
    stock.save_checkpoint(tmp_path / "model.ckpt")
    model = LinearRegression.load_from_checkpoint(tmp_path / "model.ckpt")
    trained = model.absorbed_effects().ids[0].numbers
    new = frame[frame.worker.isin(trained[5:]) & (frame.worker % 2 == 0)].reset_index()
    trainer().predict(model, Table(new))
    new.loc[:1, "firm"] = "f11"
    new.loc[1:2, "born"] += 0.01
    expected = "3 rows cannot .*: one of born, mix was determined.*; worker and firm have levels"
    with pytest.warns(FitWarning, match=expected):
        trainer().predict(model, Table(new))
