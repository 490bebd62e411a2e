"""`model.weight` and `model.bias`: a fitted model's coefficients in the data's units.

The same lookup of attributes tells a user of statsmodels what its names are called here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from lit_linreg.engine.report.statsmodels_names import refuse_with_our_name
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.terms.schema import Schema


class FittedWeights(nn.Module):
    """A mixin that gives a fitted `LinearRegression` its `weight` and `bias`.

    Each is a new copy on the CPU, so changing it does not change the model. They are not
    properties, because a subclass must stay free to use these two common names for an attribute,
    parameter, buffer or submodule of its own. `__getattr__` supplies them only if it has not.
    """

    schema: Schema | None
    linear: nn.Linear
    _is_registering = False

    def current_fit(self) -> Fit:
        """Return the weights in the data's units. The model implements this."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in ("weight", "bias"):
                refuse_with_our_name("The model", name)
                raise
            if self._is_registering:
                raise
        if getattr(self, "schema", None) is None:
            raise AttributeError(f"The model has no {name} yet: fit it, or load a checkpoint.")
        if name == "weight":
            return self.current_fit().weight
        return None if self.linear.bias is None else self.current_fit().bias

    # torch refuses to register a name that `hasattr` finds, so these three hide ours from it.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        with self._registering():
            super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        with self._registering():
            super().register_buffer(name, tensor, persistent)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        with self._registering():
            super().add_module(name, module)

    @contextmanager
    def _registering(self) -> Iterator[None]:
        self._is_registering = True
        try:
            yield
        finally:
            self._is_registering = False
