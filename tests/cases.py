"""Every op and layer as a module with inputs, beside its reference, for tests that apply to all."""

import copy

import torch
from agreement import guidance_inputs, halves, heads
from torch import nn

import lvae_fast as lv


class Case(nn.Module):
    """`rows` are the inputs with a batch axis, and `labels` those of them that have no gradient."""

    def __init__(self, call, rows, parameters=(), labels=lambda n: [], layer=None):
        super().__init__()
        self.call, self.rows, self.labels, self.layer, self.fused = call, rows, labels, layer, True
        self.given = nn.ParameterList(parameters)
        self.register_buffer("seed", torch.tensor(5))

    def forward(self, *inputs):
        out = self.call(self, *inputs)
        return tuple(out) if isinstance(out, tuple) else (out,)

    def inputs(self, n=6):
        rows = [torch.randn(n, *shape).to(self.seed.device).requires_grad_() for shape in self.rows]
        return rows + [y.to(self.seed.device) for y in self.labels(n)]

    def twin(self):
        """The same parameters in plain PyTorch."""
        twin = copy.copy(self)
        twin.fused = False
        return twin

    @property
    def ops(self):
        return lv.ops if self.fused else lv.reference


def likelihood_case(likelihood, spread=None, width=5):
    def call(case, output, target):
        options = {spread: case.given[0]} if spread else {}
        return case.ops.reconstruction_loss(
            output, target, likelihood, reduction="sample", **options
        )

    return Case(
        call,
        [(width,)],
        [torch.randn(width)] * bool(spread),
        lambda n: [torch.rand(n, width).round()],
    )


def latent_layer(case, projection):
    mu, logvar = projection.chunk(2, 1)
    if case.fused:
        return case.layer(mu, logvar, seed=case.seed)
    return lv.reference.reparameterize_kl(
        mu, logvar, seed=case.seed, clamp=(-1.0, 1.0), free_bits=0.4
    )


def heads_layer(case, z):
    layer = case.layer
    return (
        layer(z)
        if case.fused
        else lv.reference.head_logits(
            z, layer.weights, layer.biases, mask=layer.mask, activation="silu"
        )
    )


def guidance_layer(case, z, y):
    layer, adversary = case.layer, case.layer.adversary
    return (
        layer(z, y)
        if case.fused
        else lv.reference.guidance_loss(
            z, y, layer.slope, layer.bias, adversary.weights, adversary.biases
        )
    )


CASES = {
    "reparameterize_kl": lambda: Case(
        lambda case, mu, logvar: case.ops.reparameterize_kl(
            mu, logvar, case.given[0], case.given[1], seed=case.seed, reduction="sample"
        ),
        [(2, 3, 4)] * 2,
        [torch.randn(4), torch.randn(3, 1)],
    ),
    "squared_error": lambda: likelihood_case("squared_error"),
    "gaussian": lambda: likelihood_case("gaussian", "logvar", width=130),
    "bernoulli": lambda: likelihood_case("bernoulli"),
    "poisson": lambda: likelihood_case("poisson"),
    "negative_binomial": lambda: likelihood_case("negative_binomial", "log_dispersion"),
    "categorical": lambda: Case(
        lambda case, output, target: case.ops.reconstruction_loss(
            output, target, "categorical", classes=[3, 2], reduction="sample"
        ),
        [(5,)],
        labels=lambda n: [torch.randint(2, (n, 2))],
    ),
    "categorical_loss": lambda: Case(
        lambda case, output, target, mask: case.ops.categorical_loss(
            output,
            target,
            [3, 2],
            ordinal=1,
            scores=torch.arange(3.0, device=output.device),
            mask=mask,
            reduction="none",
        ),
        [(7,)],
        labels=lambda n: [torch.randint(2, (n, 2)), torch.rand(n, 2) < 0.8],
    ),
    "head_logits": lambda: Case(
        lambda case, z: case.ops.head_logits(z, *halves(list(case.given))),
        [(4,)],
        heads(3, [4, 5, 2]),
    ),
    "guidance_loss": lambda: Case(
        lambda case, z, y: case.ops.guidance_loss(
            z,
            y,
            case.given[0],
            case.given[1],
            *halves(list(case.given)[2:]),
            n_classes=[2, 3],
            activation="tanh",
        ),
        [(5,)],
        guidance_inputs(1, 5, [2, 3], [4])[1][1:],
        lambda n: [guidance_inputs(n, 5, [2, 3], [4])[0]],
    ),
    "warp": lambda: Case(
        lambda case, image, pose: case.ops.warp(image, 0.2 * pose), [(2, 5, 4), (4,)]
    ),
    "ReparameterizeKL": lambda: Case(
        latent_layer, [(6,)], layer=lv.ReparameterizeKL(clamp=(-1.0, 1.0), free_bits=0.4)
    ),
    "ClassifierHeads": lambda: Case(
        heads_layer,
        [(4,)],
        layer=lv.ClassifierHeads(
            4, 3, (5,), mask=~torch.eye(3, 4, dtype=torch.bool), activation="silu"
        ),
    ),
    "Guidance": lambda: Case(
        guidance_layer,
        [(4,)],
        labels=lambda n: [torch.rand(n, 2) < 0.5],
        layer=lv.Guidance(4, 2, (6,)),
    ),
    "MLP": lambda: Case(
        lambda case, x: case.layer(x) if case.fused else nn.Sequential.forward(case.layer, x),
        [(4,)],
        layer=lv.MLP.from_widths([4, 7, 3]),
    ),
}


def scalar(outputs):
    """A loss that weighs every element differently."""
    return sum(
        (y.float() * torch.arange(y.numel(), device=y.device).cos().view(y.shape)).sum()
        for y in outputs
    )


def leaves(case, inputs):
    return [x for x in (*inputs, *case.parameters()) if x.requires_grad]


def both_ways(case, inputs, run=None):
    """The outputs of `run`, or of the case itself, and the gradients of their `scalar`."""
    outputs = (case if run is None else run)(*inputs)
    return outputs, torch.autograd.grad(
        scalar(outputs), leaves(case, inputs), materialize_grads=True
    )


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
