from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..reference.common import precision, with_free_bits
from . import checks, native
from .checks import REDUCTIONS
from .function import KernelFunction
from .op import Call, Fields, Floats, Ints, Launch, Op, Tensors
from .reduction import gradient_for, reduced_to
from .router import register, route
from .seeds import seed_for_call


def _gradient_bounds(bounds: Floats, mu: Tensor) -> Floats:
    """The range in which `torch.clamp` has a gradient: from torch 2.14, without its ends."""
    if torch.__version__ < "2.14":
        return bounds
    with np.errstate(over="ignore"):
        ends = np.array(bounds, np.float64 if precision(mu) is torch.float64 else np.float32)
    return tuple(np.nextafter(ends, ends[::-1]).tolist())


class _Arguments(NamedTuple):
    mu: Tensor
    logvar: Tensor
    prior_mu: Any
    prior_logvar: Any
    eps: Any
    seed: Any
    reduction: int  # an index into REDUCTIONS
    samples: int  # 0 for no such axis
    clamped: int
    low: float
    high: float

    def z_shape(self) -> Sequence[int]:
        return (self.samples, *self.mu.shape) if self.samples else self.mu.shape

    def posterior(self) -> Fields:
        """The fields of Posterior in csrc/kernels.h."""
        return dict(
            mu=self.mu,
            logvar=self.logvar,
            prior_mu=self.prior_mu,
            prior_logvar=self.prior_logvar,
            eps=self.eps,
            seed=self.seed,
            clamped=bool(self.clamped),
            low=self.low,
            high=self.high,
            scale=reduced_to(self.mu.shape, self.reduction)[1],
        )


class ReparameterizeKl(Op[_Arguments]):
    name = "reparameterize_kl"
    tensor_names = _Arguments._fields

    def named(self, call: Call) -> _Arguments:
        values: Any = (*call.tensors, *call.ints, *call.floats)
        return _Arguments(*values)

    def check(self, args: _Arguments) -> None:
        mu, eps, seed = args.mu, args.eps, args.seed
        checks.floating("logvar", args.logvar)
        if not mu.ndim:
            raise ValueError("mu must have a batch axis, but it is a scalar")
        checks.shape("logvar", args.logvar, mu.shape, "that of mu")
        for name, prior in (("prior_mu", args.prior_mu), ("prior_logvar", args.prior_logvar)):
            if prior is not None:
                checks.floating(name, prior)
                checks.broadcasts(name, prior, "mu", mu.shape)
        if eps is not None:
            checks.floating("eps", eps)
            checks.shape("eps", eps, args.z_shape(), "that of z")
        elif seed.dtype is not torch.int64:
            raise TypeError(f"seed must be int64, not {seed.dtype}")
        elif seed.numel() != 1:
            raise ValueError(f"seed must have one element, not shape {tuple(seed.shape)}")

    def nanoseconds_saved(self, args: _Arguments) -> int | None:
        # A seed's noise must be the kernel's, and the reference makes that in slow int64 steps.
        return None if args.eps is None else 2 * args.mu.numel()

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        return reference.reparameterize_kl(
            args.mu,
            args.logvar,
            args.prior_mu,
            args.prior_logvar,
            eps=args.eps,
            seed=args.seed,
            reduction=REDUCTIONS[args.reduction],
            samples=args.samples or None,
            clamp=(args.low, args.high) if args.clamped else None,
        )

    def forward(self, args: _Arguments, save: bool) -> Launch:
        mu, saved = args.mu, None
        z = mu.new_empty(args.z_shape())
        kl = mu.new_empty(reduced_to(mu.shape, args.reduction)[0], dtype=precision(mu))
        if save and not native.is_gpu(mu) and args.eps is None:
            saved = kl.new_empty(native.cpu.reparameterize_kl_saved(z=z.numel()))
        fields = dict(args.posterior(), z=z, kl=kl, saved=saved)
        return Launch("reparameterize_kl_forward", fields, (z, kl, saved))

    def backward(
        self, args: _Arguments, saved: Tensor | None, grads: Tensors, needs: Any
    ) -> Launch:
        mu, eps, (grad_z, grad_kl) = args.mu, args.eps, grads
        results = dict(
            grad_mu=mu.new_empty(mu.shape) if needs.mu else None,
            grad_logvar=args.logvar.new_empty(mu.shape) if needs.logvar else None,
            grad_prior_mu=gradient_for(args.prior_mu, mu) if needs.prior_mu else None,
            grad_prior_logvar=gradient_for(args.prior_logvar, mu) if needs.prior_logvar else None,
            grad_eps=eps.new_empty(eps.shape) if needs.eps and grad_z is not None else None,
        )
        low, high = _gradient_bounds((args.low, args.high), mu)
        fields = dict(
            args.posterior(),
            low=low,
            high=high,
            samples=args.samples or 1,
            saved=saved,
            grad_z=grad_z,
            grad_kl=grad_kl,
            **results,
        )
        return Launch("reparameterize_kl_backward", fields, (*results.values(), None))


class ReparameterizeKlFunction(KernelFunction):
    """Runs the kernels that `forward` and `backward` of `ReparameterizeKl` name."""


_OP = register(ReparameterizeKl, ReparameterizeKlFunction)


def check_options(
    clamp: tuple[float, float] | None, free_bits: float, samples: int | None, reduction: str
) -> tuple[Ints, Floats]:
    code = checks.choice("reduction", reduction, REDUCTIONS)
    if free_bits:
        checks.finite("free_bits", free_bits, 0)
        if code > 1:
            raise ValueError(f"free_bits needs reduction 'batchmean' or 'sum', not {reduction!r}")
        code = REDUCTIONS.index("none")
    draws = 0 if samples is None else checks.count("samples", samples)
    if clamp is None:
        return (code, draws, 0), (0.0, 0.0)
    if not isinstance(clamp, tuple | list) or len(clamp) != 2 or not clamp[0] <= clamp[1]:
        raise ValueError(f"clamp must be (low, high) with low <= high, not {clamp}")
    return (code, draws, 1), (float(clamp[0]), float(clamp[1]))


def reparameterize_kl(
    mu: Tensor,
    logvar: Tensor,
    prior_mu: Tensor | None = None,
    prior_logvar: Tensor | None = None,
    *,
    eps: Tensor | None = None,
    seed: Tensor | int | None = None,
    generator: torch.Generator | None = None,
    clamp: tuple[float, float] | None = None,
    free_bits: float = 0.0,
    samples: int | None = None,
    reduction: str = "batchmean",
) -> tuple[Tensor, Tensor]:
    """Draws `z = mu + exp(logvar / 2) * eps` and returns it with KL(q || prior).

    Args:
        mu, logvar: the posterior, `[B, ...]`, with any strides.
        prior_mu, prior_logvar: broadcast to `mu`; zero if left out.
        eps: noise of `z`'s shape, in place of the kernel's own.
        seed: an int64 that fixes the kernel's noise, the same on every device.
        generator: where to draw that seed, in place of torch's default generator.
        clamp: bounds on `logvar`, for both results.
        free_bits: a floor, in nats, on each coordinate's mean KL over the batch.
        samples: that many draws, on a new first axis of `z`.
        reduction: "batchmean", "sum", "sample" (one value a row) or "none".

    Returns:
        `z` in `mu`'s dtype, and the KL in float32, or float64 if `mu` is.
    """
    checks.floating("mu", mu)
    ints, floats = check_options(clamp, free_bits, samples, reduction)
    if (eps is not None) + (seed is not None) + (generator is not None) > 1:
        raise ValueError("give at most one of eps, seed and generator")
    if seed is not None:
        seed = torch.as_tensor(seed, device=mu.device)
    elif eps is None:
        seed = seed_for_call(mu.device, generator)
    z, kl = route(_OP, (mu, logvar, prior_mu, prior_logvar, eps, seed), ints, floats)
    return z, with_free_bits(kl, free_bits, reduction) if free_bits else kl
