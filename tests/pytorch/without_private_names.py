"""For test_private_names.py: runs the product in a child process for each name that is hidden.

Torch itself still needs the names, so each is hidden only from the import of lvae_fast.
"""

import builtins
import json
import os
import pkgutil
import sys
import warnings
from unittest import mock

import numpy as np
import scipy.sparse  # noqa: F401, so that each child need not import it
import sklearn.model_selection
import sklearn.tree  # noqa: F401
import torch
from torch.autograd import forward_ad

NAMES = [
    "torch._C._are_functorch_transforms_active",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._DisableTorchDispatch",
    "torch._foreach_copy_",
    "torch._standard_gamma",
    "torch.autograd.forward_ad._current_level",
    "torch.nn.modules.module._has_any_global_hook",
    "torch.nn.Module._forward_hooks",
    "torch.Tensor._post_accumulate_grad_hooks",
    "torch.Tensor._values",
    "torch.utils._python_dispatch.TorchDispatchMode",
]


def import_without(hidden):
    def resolve_name(name, real=pkgutil.resolve_name):
        if name.replace(":", ".") == hidden:
            raise AttributeError(name)
        return real(name)

    def has(owner, name, real=hasattr):
        return name != hidden.rpartition(".")[2] and real(owner, name)

    with (
        mock.patch.object(pkgutil, "resolve_name", resolve_name),
        mock.patch.object(builtins, "hasattr", has),
        warnings.catch_warnings(record=True) as caught,
    ):
        import lvae_fast
    return lvae_fast, " ".join(str(warning.message) for warning in caught)


def results(lv):
    from lvae_fast.evaluation.probes import probe

    torch.manual_seed(0)
    x, y = torch.poisson(torch.full((40, 5), 3.0)), torch.rand(40, 2) < 0.5
    model = lv.GuidedVAE(5, 4, 2, 8, "negative_binomial", adversary=4)
    history = lv.fit(model, x.to_sparse(), y, epochs=2, batch_size=20, seed=0, progress=False)
    model.save("model.safetensors")
    numbers = [*history["loss"], *lv.load("model.safetensors").edit(x, 0, True)[0].tolist()]

    def kl(mu):
        return lv.reparameterize_kl(mu, x[:, :2] / 9, seed=1)[1]

    numbers += torch.func.grad(kl)(x[:, 2:4])[0].tolist()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x[:, 2:4].clone(), torch.ones(40, 2))
        numbers.append(forward_ad.unpack_dual(kl(dual)).tangent.item())
    model.encoder[0].register_forward_hook(lambda module, inputs, out: 2 * out)
    numbers += model.encode(x)[0][0].tolist()
    numbers.append(probe(np.eye(2)[y[:, 0].long()], y[:, 0].long().numpy(), 0))
    variance = model.sample(4000).var().item()
    return {"numbers": numbers, "variance of draws": variance, "path": history.path.kind}


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.func.grad(torch.sum)(torch.ones(1))  # whose imports take seconds
    with forward_ad.dual_level():
        forward_ad.make_dual(torch.ones(1), torch.ones(1))
    for name in ["nothing", *NAMES]:
        if not (child := os.fork()):
            lv, warning = import_without(name)
            print(json.dumps([name, {**results(lv), "warning": warning}]), flush=True)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            sys.exit(f"it failed without {name}")
