import os

import torch

import lvae_fast as lv


def test_the_kernels_run_on_torchs_own_threads(cpu, threads):
    threads(7)
    x = torch.randn(512, 512).exp()  # which starts torch's pool
    before = set(os.listdir("/proc/self/task"))
    lv.reparameterize_kl(x, x, seed=0)
    assert len(before) >= 7 and set(os.listdir("/proc/self/task")) <= before
