"""Measures lit-linreg beside its peers, checks that the answers agree, and prints Markdown.

    python scripts/benchmark.py [SECTION ...] [--device cuda] [--scale 0.1]

It needs the `benchmark` extra. At full scale it takes 12 GB of memory and 10 GB of temporary disk.
"""

import argparse

import torch
from benchmarks import (
    commands,
    descent,
    effects,
    epochs,
    folds,
    formulas,
    iterated,
    reading,
    solving,
    vectorising,
)
from benchmarks.measuring import Setting, hardware

SECTIONS = {
    "solve": solving.solve_shapes,
    "ridge": solving.automatic_ridge,
    "folds": folds.ten_folds,
    "lasso": iterated.lasso_search,
    "robust": iterated.robust_losses,
    "sgd": descent.convergence,
    "epoch": descent.one_epoch,
    "objectives": epochs.until_converged,
    "csv": reading.analytic_on_csv,
    "parquet": reading.analytic_on_parquet,
    "formula": formulas.formula_on_parquet,
    "scaling": commands.sgd_on_sorted_parquet,
    "step": commands.step_cost,
    "tables": commands.real_tables,
    "effects": effects.two_way,
    "levels": effects.many_levels,
    "startup": commands.startup,
    "logging": commands.logging_cost,
    "vectorising": vectorising.three_ways,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of rows")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    setting = Setting(torch.device(options.device), options.scale)
    print(hardware(setting.device))
    for name in options.sections or SECTIONS:
        print(f"\n## {name}\n", flush=True)
        SECTIONS[name](setting)


if __name__ == "__main__":
    main()
