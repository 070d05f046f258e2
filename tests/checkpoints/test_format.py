from collections import deque

import numpy as np
import pytest
import torch

from rl_lightning import RunError
from rl_lightning.checkpoints.format import from_plain, to_plain


def test_state_survives_a_safe_load(tmp_path):
    state = {
        "array": np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        "scalars": (np.float32(1.5), np.bool_(True), np.str_("K"), 2**100),
        (1, 2): deque([np.zeros(1)], maxlen=3),
        "__type__": None,
    }
    torch.save(to_plain(state), tmp_path / "state.pt")
    assert repr(from_plain(torch.load(tmp_path / "state.pt", weights_only=True))) == repr(state)


def test_other_objects_are_refused_on_saving():
    with pytest.raises(RunError, match="cannot hold a object"):
        to_plain({"simulator": object()})
