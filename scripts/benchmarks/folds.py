"""The speed of cross-validation from merged moments, beside scikit-learn's refit for each fold."""

from functools import partial

import numpy as np
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import KFold, cross_val_score

import lit_linreg
from benchmarks.measuring import Setting, check_agreement, planted, print_head, print_row

FOLDS = 10


def ten_folds(setting: Setting) -> None:
    """Time ten-fold cross-validation under each kind of split, beside `cross_val_score`."""
    peers = {
        "`Ridge`": Ridge(alpha=1e-9, solver="cholesky"),
        "`LinearRegression`": LinearRegression(),
    }
    names = (f"`cross_val_score`, {name}" for name in peers)
    print_head("rows x features", "one fit", "random", "ordered", "group", "time", *names)
    for full, features in [(1_000_000, 100), (50_000, 1000), (2_000_000, 13)]:
        rows = setting.rows(full, fewest=3 * features)
        x, y = planted(rows, features)
        fit = partial(lit_linreg.fit, x, y, accelerator=setting.device.type)
        ordered = partial(fit, folds=FOLDS, split="ordered")
        keyed = partial(fit, folds=FOLDS, split_by=np.arange(rows) // 10)
        fits = [fit, partial(fit, folds=FOLDS), ordered]
        fits += [partial(keyed, split=split) for split in ("group", "time")]
        seconds = setting.timed_in_turns(fits, rounds=3)
        ours = [fold.mse for fold in ordered().results.cv.per_fold]
        for name, peer in peers.items():
            scoring = "neg_mean_squared_error"
            took, scores = setting.timed(
                partial(cross_val_score, peer, x, y, cv=KFold(FOLDS), scoring=scoring)
            )
            check_agreement(name, -scores, ours, 1e-9)
            seconds.append(took)
        print_row([f"{rows:,} x {features:,}", *seconds])
