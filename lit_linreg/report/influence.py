"""influence.csv: the leverage and Cook's distance of every training row."""

from pathlib import Path

import pandas as pd

from lit_linreg.report.files import replacing, spreadsheet_text
from lit_linreg.stats.findings import Findings

INFLUENCE = "influence.csv"


def write_influence(folder: Path, results: Findings) -> None:
    """Only where every row was kept. Several targets follow one another, in a further column."""
    table = results.traces.influence
    if table is None:
        return
    path = folder / INFLUENCE
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        for target, name in enumerate(results.targets):
            columns = {
                "row": table.row,
                "residual": table.residual[:, target],
                "leverage": table.leverage,
                "cooks_distance": table.cooks_distance[:, target],
            }
            frame = pd.DataFrame(columns, copy=False)
            if len(results.targets) > 1:
                frame["target"] = spreadsheet_text(name)
            frame.to_csv(file, index=False, header=target == 0)
