"""The findings of a fit, as users get them."""

from lit_linreg.report.layout import as_html
from lit_linreg.report.summary import summary_sections
from lit_linreg.report.terminal import summary
from lit_linreg.stats.findings import Findings


class Results(Findings):
    """Print it for the summary; `to_frame()` gives the coefficients, and `to_dict()` the JSON."""

    @classmethod
    def of(cls, findings: Findings) -> "Results":
        return cls(**vars(findings))

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return as_html(summary_sections(self))
