"""A fitted model as something to use, save and load."""

import json
from dataclasses import asdict
from typing import IO, TYPE_CHECKING, Any, Self

import numpy as np
import torch
from lightning import LightningModule
from lightning.fabric.utilities.types import _PATH
from torch import Tensor, nn

from lit_linreg.errors import InputError
from lit_linreg.linalg.arrays import column_names
from lit_linreg.solvers.problem import Fit
from lit_linreg.solvers.whitening import Coordinates
from lit_linreg.stats.uncertainty import Uncertainty
from lit_linreg.terms.schema import Schema
from lit_linreg.training.checkpoint import FORMAT, KEY, check_checkpoint, migrate, read_checkpoint
from lit_linreg.training.descent import Options
from lit_linreg.training.scaling import Scaling

if TYPE_CHECKING:
    from lit_linreg.report.results import Results


class Fitted(LightningModule):
    """The layer, its scaling and its schema. They are built from the data or from a checkpoint."""

    linear: nn.Linear
    scaling: Scaling

    def __init__(self, options: Options) -> None:
        super().__init__()
        # A NumPy number would be saved, and then refuse to load.
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in vars(options).items()}
        self.options = Options(**plain)
        self._set_hparams(plain)
        self._hparams_initial, self._hparams_name = dict(plain), "kwargs"
        self._log_hyperparams = False  # Report logs them at the end, beside real metrics
        self.schema: Schema | None = None
        self.trained_on: dict[str, Any] = {}  # what recognises the data, and its means
        self.uncertainty: Uncertainty | None = None  # these two come from AnalyticSolution
        self.results: Results | None = None

    def build(self, schema: Schema, frame: Coordinates, bias: bool) -> None:
        targets, terms = frame.gain.shape
        self.schema, self.scaling = schema, Scaling(frame).to(self.device)
        self.linear = nn.Linear(terms, targets, bias, dtype=torch.float64).to(self.device)

    def as_features(self, x: Any) -> Tensor:
        """Checked, because broadcasting would accept a wrong shape and give a wrong answer."""
        self._require_fit()
        if self.schema is not None and (names := column_names(x)):
            self.schema.check_order(names)
        x = torch.as_tensor(x if isinstance(x, Tensor) else np.array(x), device=self.device)
        terms = self.linear.in_features
        x = x[:, None] if x.ndim == 1 and terms == 1 else x
        if not x.ndim or x.shape[-1] != terms:
            raise InputError(f"The model takes rows of {terms} terms, not shape {tuple(x.shape)}.")
        features: Tensor = x.double()
        return features

    @torch.no_grad()
    def current_fit(self) -> Fit:
        """A copy of the weights in the data's units, on the CPU."""
        self._require_fit()
        height = self.scaling.offset + (0 if self.linear.bias is None else self.linear.bias)
        weight = self.scaling(self.linear.weight)
        return Fit.about(self.scaling.centre.cpu(), height.cpu(), weight.cpu())

    def to_linear(self) -> nn.Linear:
        """A plain float64 `nn.Linear` in the data's units, with the same predictions."""
        fit, bias = self.current_fit(), self.linear.bias is not None
        layer = nn.Linear(self.linear.in_features, self.linear.out_features, bias, "meta")
        layer.weight = nn.Parameter(fit.weight)
        if bias:
            layer.bias = nn.Parameter(fit.bias)
        return layer

    def to_onnx(self, file_path: Any = None, input_sample: Any = None, **kwargs: Any) -> Any:
        """Lightning's export, by default with input `x` and output `y` for any number of rows."""
        self._require_fit()
        if input_sample is None:
            input_sample = self.scaling.centre.repeat(2, 1)
        if isinstance(input_sample, Tensor) and len(input_sample) == 1:
            input_sample = input_sample.repeat(2, 1)  # torch would take a size of 1 for fixed
        kwargs = {"input_names": ["x"], "output_names": ["y"], "verbose": False, **kwargs}
        if not {"dynamic_axes", "dynamic_shapes"} & kwargs.keys():
            if kwargs.get("dynamo", True):
                kwargs["dynamic_shapes"] = ({0: "rows"},)
            else:
                kwargs["dynamic_axes"] = {kwargs["input_names"][0]: {0: "rows"}}
        training = self.training
        try:
            self.eval()
            return super().to_onnx(file_path, input_sample, **{"external_data": False} | kwargs)
        finally:
            self.train(training)

    def _require_fit(self) -> None:
        if self.schema is None:
            raise InputError("The model has no weights yet: fit it, or load a checkpoint.")

    def get_extra_state(self) -> Tensor:
        """The schema as JSON, so that a state dict is a whole model and holds only tensors."""
        text = json.dumps(self.schema and self.schema.to_dict())
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.schema = stored_schema(state)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        shapes = {name: value.shape for name, value in self.state_dict().items()}
        if any(shapes.get(k) != v.shape for k, v in state_dict.items() if k != "_extra_state"):
            self.set_extra_state(state_dict["_extra_state"])
            assert self.schema is not None
            saved = {
                k.removeprefix("scaling."): v for k, v in state_dict.items() if "scaling." in k
            }
            self.build(self.schema, Coordinates(**saved), "linear.bias" in state_dict)
        return super().load_state_dict(state_dict, strict, assign)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        uncertainty = self.uncertainty and asdict(self.uncertainty)
        ours = {"format": FORMAT, "trained_on": self.trained_on, "uncertainty": uncertainty}
        checkpoint.setdefault(KEY, {}).update(ours)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_checkpoint(checkpoint, "The file")
        entry = migrate(checkpoint[KEY])
        self.trained_on, saved = entry["trained_on"], entry["uncertainty"]
        self.uncertainty = saved and Uncertainty(**{**saved, "fit": Fit(**saved["fit"])})

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: _PATH | IO[bytes], map_location: Any = "cpu", **kwargs: Any
    ) -> Self:
        """Lightning's, once the file is known to be ours and to name no code."""
        read_checkpoint(checkpoint_path)
        if hasattr(checkpoint_path, "seek"):
            checkpoint_path.seek(0)
        kwargs["weights_only"] = True
        return super().load_from_checkpoint(checkpoint_path, map_location, **kwargs)


def stored_schema(state: Tensor) -> Schema:
    return Schema.from_dict(json.loads(state.cpu().numpy().tobytes()))
