"""A fitted model in the data's units: as `weight` and `bias`, as a plain layer, and as ONNX."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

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
            if name not in ("weight", "bias") or self._is_registering:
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


def plain_layer(fit: Fit, bias: bool) -> nn.Linear:
    """Return an `nn.Linear` with the weight of `fit` and, if asked for, its bias."""
    targets, terms = fit.weight.shape
    # On the meta device the layer draws no random numbers, so the user's seed is not disturbed.
    layer = nn.Linear(terms, targets, bias, device="meta")
    layer.weight = nn.Parameter(fit.weight)
    if bias:
        layer.bias = nn.Parameter(fit.bias)
    return layer


def onnx_arguments(fit: Fit, sample: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the sample input and the keyword arguments for `torch.onnx.export`.

    The user's `sample` and `given` arguments take priority over our defaults.
    """
    if sample is None:
        sample = fit.centre[None]
    if isinstance(sample, Tensor) and len(sample) == 1:
        sample = sample.repeat(2, 1)  # torch would treat a size of 1 as fixed.
    arguments = {
        "input_names": ["x"],
        "output_names": ["y"],
        "verbose": False,
        "external_data": False,
        **given,
    }
    if "dynamic_axes" in given or "dynamic_shapes" in given:
        return sample, arguments
    if arguments.get("dynamo", True):
        return sample, arguments | {"dynamic_shapes": ({0: "rows"},)}
    return sample, arguments | {"dynamic_axes": {arguments["input_names"][0]: {0: "rows"}}}
