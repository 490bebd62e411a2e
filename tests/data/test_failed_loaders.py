"""An error in one of our dataloader hooks does not harm the later loaders of the process."""

import pytest
from torch.utils.data import DataLoader

from lit_linreg import InputError, Table, fit
from tests.support import houses, trainer


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_lightning_is_not_left_with_a_patched_dataloader(stage):
    model = fit(houses(), "price ~ area")
    before = DataLoader.__init__
    with pytest.raises(InputError, match="area"):
        getattr(trainer(), stage)(model, Table(houses().drop(columns="area")))
    assert DataLoader.__init__ is before
