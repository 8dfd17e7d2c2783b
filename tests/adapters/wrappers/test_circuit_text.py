import fnlib_torch
import numpy as np
import pandas as pd
import torch
from numpy.testing import assert_allclose

import fnlib.circuits as fc

FRAME = pd.DataFrame({"color": ["red", "blue", "red", "green"] * 30, "size": [10, 20, 20, 10] * 30})


def test_text_columns_are_passed_and_returned_as_codes():
    circuit = fc.chow_liu(FRAME)
    module = fnlib_torch.to_torch(circuit)
    rows = module.sample(6, generator=torch.Generator().manual_seed(0))
    codes, sizes = rows.long().numpy().T
    decoded = {"color": np.array(circuit.levels[0])[codes], "size": sizes}
    assert_allclose(module(rows).detach(), fc.log_prob(circuit, decoded), rtol=1e-5)

    event, given = {"color": ["red", "purple"]}, torch.tensor([[torch.nan, 20]])
    assert_allclose(module.compute_probability(event, given=given).detach(), 0.5, atol=0.01)
