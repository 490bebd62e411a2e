"""What a model knows about its weights besides their values."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from lit_linreg.engine.config import Flags
from lit_linreg.engine.results import Results
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.stats.diagnostics.extrapolation import Support
from lit_linreg.engine.stats.inference.infer import Uncertainty
from lit_linreg.engine.stats.inference.instruments import on_actual_terms
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.errors import Note
from lit_linreg.training.sgd.descent import DescentState
from lit_linreg.training.stored_results import pack_results


@dataclass
class Record:
    """The facts of a fit that outlive it. A checkpoint stores them.

    Attributes:
        epochs: The number of epochs that the weights have been trained for.
        lr: The learning rate of the last epoch.
        unconverged: Whether the weights come from SGD that was stopped or has not converged.
        descent_state: What SGD needs in order to resume, including a robust loss's scale.
        support: The region that the training rows cover, for warning of extrapolation.
        effects: The fixed effects of the absorbed columns, if there are any.
        options: The flags of the run, which later commands take as their defaults.
        uncertainty: What prediction intervals are computed from. `AnalyticSolution` provides this
            and the next two.
        smearing: Duan's factor for each target, which turns a predicted log(y) into a mean of y.
        results: Everything that the fit reports. It is None until the fit has ended.
    """

    epochs: int = 0
    lr: float | None = None
    unconverged: bool = False
    descent_state: DescentState = field(
        default_factory=lambda: DescentState(halvings=0, progress={})
    )
    support: Support | None = None
    effects: Effects | None = None
    options: Flags = field(default_factory=dict)
    uncertainty: Uncertainty | None = None
    smearing: list[float] | None = None
    results: Results | None = None

    @classmethod
    def for_new_fit(cls, data: Dataset, problem: Problem, epochs: int, uses_sgd: bool) -> "Record":
        """Return the record at the start of a fit, for weights that have had `epochs` already."""
        problem = on_actual_terms(problem, data)  # Rows to predict have no fitted terms.
        if data.schema.is_wide:  # Describing the region would take a (terms, terms) matrix.
            support = None
        elif data.absorption is None:
            support = Support.of(problem)
        else:
            support = Support.beside_effects(problem, data.absorption)
        return cls(epochs=epochs, unconverged=uses_sgd, support=support)

    @property
    def loss_scale(self) -> Tensor | None:
        """Each target's Huber scale, or the width of its quantile's smoothing, or else None."""
        return self.descent_state["progress"].get("scale")

    @loss_scale.setter
    def loss_scale(self, scale: Tensor) -> None:
        self.descent_state["progress"]["scale"] = scale

    def add_results(self, results: Results, uncertainty: Uncertainty | None) -> None:
        """Keep what `AnalyticSolution` worked out at the end of the fit."""
        self.results = results
        self.uncertainty = uncertainty
        smearing = (results.sgd or results.analytic).smearing
        self.smearing = None if smearing is None else smearing.tolist()

    def cautions(self) -> list[Note]:
        """Return the warnings that should accompany any score or prediction from these weights."""
        if not self.unconverged:
            return []
        message = "These weights are from a run of SGD that was stopped or has not converged."
        return [Note("not_converged", message)]

    def to_entry(self) -> dict[str, Any]:
        """Return the record as tensors and plain values, for our entry in a checkpoint."""
        return {
            "epochs": self.epochs,
            "lr": self.lr,
            "unconverged": self.unconverged,
            **self.descent_state,
            "support": None if self.support is None else asdict(self.support),
            "options": self.options,
            "uncertainty": None if self.uncertainty is None else _fields_of(self.uncertainty),
            "effects": None if self.effects is None else self.effects.to_entry(),
            "smearing": self.smearing,
            "results": None if self.results is None else pack_results(self.results),
        }

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> "Record":
        """Rebuild a record from our entry in a checkpoint. Earlier formats lack some keys.

        The results are left to `unpack_results`, which also needs the model's schema.
        """
        record = cls(
            epochs=entry["epochs"],
            lr=entry.get("lr"),
            unconverged=entry.get("unconverged", False),
            descent_state=DescentState(
                halvings=entry["halvings"], progress=entry.get("progress", {})
            ),
            options=entry.get("options", {}),
            smearing=entry.get("smearing"),
        )
        if (effects := entry.get("effects")) is not None:
            record.effects = Effects.from_entry(effects)
        if (support := entry.get("support")) is not None:
            record.support = Support.from_entry(support)
        if (uncertainty := entry["uncertainty"]) is not None:
            record.uncertainty = Uncertainty(**{**uncertainty, "fit": Fit(**uncertainty["fit"])})
        return record


def _fields_of(uncertainty: Uncertainty) -> dict[str, Any]:
    # `asdict` would copy the root. The results may hold the same matrix, and torch saves it once.
    return {**vars(uncertainty), "fit": dict(vars(uncertainty.fit))}
