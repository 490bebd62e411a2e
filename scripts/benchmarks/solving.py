"""The speed of `solve` on arrays in memory, beside other libraries."""

from functools import partial

import numpy as np
import statsmodels.api as sm
import torch
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LinearRegression, Ridge, RidgeCV
from sklearn.metrics import r2_score

from benchmarks.measuring import Setting, check_agreement, planted, print_head, print_row
from lit_linreg import solve

SHAPES = [(1_000_000, 100), (100_000, 1_000), (5_000_000, 13)]
CPU_PEERS = {
    "`Ridge`, Cholesky": lambda x, y: Ridge(0, solver="cholesky").fit(x, y).coef_,
    "glum": lambda x, y: GeneralizedLinearRegressor(family="normal", alpha=0).fit(x, y).coef_,
    "`LinearRegression`": lambda x, y: LinearRegression().fit(x, y).coef_,
    "statsmodels": lambda x, y: sm.OLS(y, sm.add_constant(x)).fit().params[1:],
}


def lstsq(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return the slopes that `torch.linalg.lstsq` finds for the centred data."""
    return torch.linalg.lstsq(x - x.mean(0), (y - y.mean())[:, None]).solution.cpu()


def solve_shapes(setting: Setting) -> None:
    """Time least squares on three shapes of data. `x.T @ x` alone is shown as a lower bound."""
    on_gpu = setting.device.type == "cuda"
    peers = {"`torch.linalg.lstsq`": lstsq} if on_gpu else CPU_PEERS
    print_head("seconds", "`x.T @ x`", "`solve`", *peers)
    for rows, features in SHAPES:
        x, y = planted(setting.rows(rows), features)
        if on_gpu:
            x, y = (torch.from_numpy(part).to(setting.device) for part in (x, y))
        limit = setting.timed(lambda x=x: x.T @ x)[0]
        ours, solution = setting.timed(partial(solve, x, y))
        seconds = [limit, ours]
        for name, peer in peers.items():
            theirs, weight = setting.timed(partial(peer, x, y))
            check_agreement(name, np.asarray(weight), solution.weight.numpy(), 1e-8)
            seconds.append(theirs)
        print_row([f"{len(x):,} x {features:,}", *seconds])


def automatic_ridge(setting: Setting) -> None:
    """Compare `solve(ridge="auto")` with `RidgeCV`, in time and in R2 on new rows.

    The features have a decaying spectrum, as embeddings do, and the ten targets range from almost
    noiseless to very noisy.
    """
    rows = setting.rows(40_000)
    random = np.random.default_rng(0)
    rotation = np.linalg.qr(random.standard_normal((384, 384)))[0]
    x = random.standard_normal((rows + 10_000, 384)) / np.arange(1, 385) @ rotation
    y = x @ random.standard_normal((384, 10))
    y += random.standard_normal(y.shape) * y.std(0) * np.geomspace(0.1, 5, 10)
    train = [torch.from_numpy(part[:rows]).to(setting.device) for part in (x, y)]
    ours, solution = setting.timed(partial(solve, *train, ridge="auto"))
    peer = RidgeCV(np.logspace(-4, 4, 17), alpha_per_target=True)
    theirs, _ = setting.timed(partial(peer.fit, x[:rows], y[:rows]))
    predicted = x[rows:] @ solution.weight.numpy().T + solution.bias.numpy()
    scores = [
        r2_score(y[rows:], each, multioutput="raw_values")
        for each in (predicted, peer.predict(x[rows:]))
    ]
    print_head(f"{rows:,} x 384, 10 targets", "seconds", "mean R2 on new rows")
    print_row(['`solve(ridge="auto")`', ours, f"{scores[0].mean():.5f}"])
    print_row(["`RidgeCV`, 17 alphas", theirs, f"{scores[1].mean():.5f}"])
    print(f"\nThe largest difference in one target's R2: {abs(scores[0] - scores[1]).max():.1e}.")
    check_agreement("RidgeCV", scores[1], scores[0], 0.002 if setting.scale >= 1 else 0.05)
