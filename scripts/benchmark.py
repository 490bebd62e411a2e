"""Measures lit-linreg beside its peers, checks that the answers agree, and prints Markdown.

    python scripts/benchmark.py [SECTION ...] [--device cuda] [--scale 0.1] [--once]

It needs the `benchmark` extra. At full scale it takes 12 GB of memory and 10 GB of temporary disk.
"""

import argparse

import torch
from benchmarks import (
    commands,
    econometrics,
    effects,
    epochs,
    folds,
    formulas,
    lasso_and_robust,
    overhead,
    reading,
    sgd,
    solving,
    vectorising,
    wide,
)
from benchmarks.measuring import Setting, hardware

SECTIONS = {
    "solve": solving.solve_shapes,
    "targets": overhead.against_targets,
    "ridge": solving.automatic_ridge,
    "kernel": wide.few_dense_rows,
    "sparse": wide.beside_scikit_learn,
    "sparse-sgd": wide.sgd_epochs,
    "million": wide.at_a_million,
    "processes": wide.second_process,
    "folds": folds.ten_folds,
    "lasso": lasso_and_robust.lasso_search,
    "robust": lasso_and_robust.robust_losses,
    "sgd": sgd.convergence,
    "epoch": sgd.one_epoch,
    "objectives": epochs.until_converged,
    "csv": reading.analytic_on_csv,
    "parquet": reading.analytic_on_parquet,
    "formula": formulas.formula_on_parquet,
    "scaling": commands.sgd_on_sorted_parquet,
    "step": commands.step_cost,
    "tables": commands.real_tables,
    "effects": effects.two_way,
    "levels": effects.many_levels,
    "instruments": econometrics.instruments,
    "panel": econometrics.ten_times_the_rows,
    "startup": commands.startup,
    "logging": commands.logging_cost,
    "vectorising": vectorising.three_ways,
}


def main() -> None:
    """Run the sections that the command line names, or all of them."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of rows")
    parser.add_argument("--once", action="store_true", help="time everything once: quick but noisy")
    options = parser.parse_args()
    unknown = set(options.sections) - set(SECTIONS)
    if unknown:
        parser.error(f"there is no section {unknown.pop()}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    setting = Setting(device=torch.device(options.device), scale=options.scale, once=options.once)
    print(hardware(setting.device))
    for name in options.sections or SECTIONS:
        print(f"\n## {name}\n", flush=True)
        SECTIONS[name](setting)


if __name__ == "__main__":
    main()
