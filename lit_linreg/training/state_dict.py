"""The state dict is a whole model, and holds only tensors."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_linreg.solvers.whitening import Coordinates
from lit_linreg.terms.schema import Schema

StateDict = Mapping[str, Tensor]
DESCRIPTION = "_extra_state"  # torch's key for what is not a parameter or a buffer


def pack_description(schema: Schema | None, trained_on: dict[str, Any]) -> Tensor:
    """The schema, and what recognises the training rows, as the bytes of JSON."""
    tree = None if schema is None else {**schema.to_dict(), "trained_on": trained_on}
    return torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)


def unpack_description(packed: Tensor) -> tuple[Schema | None, dict[str, Any]]:
    tree = json.loads(packed.cpu().numpy().tobytes())
    if tree is None:
        return None, {}
    trained_on = tree.pop("trained_on", {})
    return Schema.from_dict(tree), trained_on


def same_weights(own: StateDict, given: StateDict) -> bool:
    """Whether loading `given` would leave the predictions as they are."""
    return all(
        name in own and own[name].cpu().equal(value.cpu())
        for name, value in _of_the_layer(given).items()
    )


def new_coordinates(own: StateDict, given: StateDict) -> Coordinates | None:
    """Those of a whole model in `given`, if the present layer has not the shape to take it."""
    own_shapes = {name: value.shape for name, value in _of_the_layer(own).items()}
    shapes = {name: value.shape for name, value in _of_the_layer(given).items()}
    if shapes == own_shapes or "scaling.gain" not in given:
        return None
    return Coordinates(
        centre=given["scaling.centre"],
        offset=given["scaling.offset"],
        gain=given["scaling.gain"],
        matrix=given.get("scaling.matrix"),
    )


def _of_the_layer(state: StateDict) -> StateDict:
    return {
        name: value for name, value in state.items() if name.startswith(("linear.", "scaling."))
    }
