"""What the CUDA back end does on devices that the shim imitates."""

import pytest
import torch
from conftest import ON_SHIM, SHIM_DEVICES, use_shim

import lvae_fast as lv

pytestmark = pytest.mark.skipif(not ON_SHIM, reason="needs the shim: see tests/native/run")


def test_an_old_driver_is_named_as_the_cause(device, monkeypatch):
    use_shim(monkeypatch, SHIM_DEVICES["old driver"])
    with pytest.raises(RuntimeError, match=r"toolkit 13\.0, which is newer than the driver"):
        lv.reparameterize_kl(torch.zeros(2, 2), torch.zeros(2, 2))
