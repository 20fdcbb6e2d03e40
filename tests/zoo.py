"""A small instance of every kind of model, with data for it."""

from typing import NamedTuple

import torch
from torch import nn

import lvae_fast as lv

ROWS, IMAGE = 50, (2, 4, 6)


class Specimen(NamedTuple):
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor | None = None
    options: dict = {}  # noqa: RUF012

    def fit(self, **options):
        settings = {
            "epochs": 3,
            "batch_size": 16,
            "seed": 1,
            "progress": False,
            **self.options,
            **options,
        }
        return lv.fit(self.model, self.x, self.y, **settings)

    def networks(self):
        """New instances of the model's own networks."""
        return conv_networks() if self.model.user_networks else {}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(0.2), nn.Flatten(), nn.Linear(24, 12)
        )

    def forward(self, x, c=None):
        return (self.net(x) if c is None else self.net(x) + c.reshape(len(c), -1)[:, :1]).chunk(
            2, 1
        )


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(6, 24), nn.Unflatten(1, (3, 2, 4)), nn.ConvTranspose2d(3, 2, 3)
        )

    def forward(self, z, c=None):
        return self.net(z if c is None else z + c.reshape(len(c), -1)[:, :1])


def conv_networks():
    return {"encoder": Encoder(), "decoder": Decoder()}


def table():
    return torch.randn(ROWS, 5) * torch.tensor([0.01, 1, 1, 5, 1000]) + 3


def images():
    return torch.rand(ROWS, *IMAGE)


def counts():
    return torch.poisson(torch.rand(ROWS, 5) * 6)


def classes(*sizes):
    return torch.stack([torch.arange(ROWS)[torch.randperm(ROWS)] % k for k in sizes], 1)


def with_holes(model, x, y=None):
    mask = torch.rand(x.shape) < 0.8
    return Specimen(model, x.masked_fill(~mask, torch.nan), y, {"mask": mask})


BUILT_IN = {
    "VAE": lambda: Specimen(lv.VAE(5, 6, 9), table()),
    "VAE with missing values": lambda: with_holes(lv.VAE(5, 6, (9,)), table()),
    "VAE of Poisson counts": lambda: Specimen(lv.VAE(5, 6, 9, "poisson"), counts().long()),
    "VAE of negative binomial counts": lambda: Specimen(
        lv.VAE(5, 6, 9, "negative_binomial"),
        counts(),
        None,
        {"size_factor": torch.rand(ROWS) + 0.5},
    ),
    "CVAE": lambda: Specimen(
        lv.CVAE(5, 6, 3, 9, "squared_error"), torch.randn(ROWS, 5), classes(3)[:, 0]
    ),
    "CVAE of columns": lambda: Specimen(
        lv.CVAE(5, 6, [3, 2], 9, learned_prior=True), table(), classes(3, 2), {"free_bits": 0.05}
    ),
    "CVAE of a vector": lambda: Specimen(
        lv.CVAE(5, 6, hidden=9, condition_dim=5), table(), table()
    ),
    "CVAE of classes and values": lambda: Specimen(
        lv.CVAE(5, 6, [3, 2], 9, condition_dim=5, learned_prior=True),
        table(),
        torch.cat([classes(3, 2), table()], 1),
    ),
    "CVAE of an image": lambda: Specimen(
        lv.CVAE(IMAGE, 6, None, 9, "bernoulli", condition_dim=IMAGE, learned_prior=True),
        images(),
        images(),
    ),
    "GuidedVAE": lambda: Specimen(
        lv.GuidedVAE(IMAGE, 6, 2, 9, "bernoulli"), images(), classes(2, 2) > 0
    ),
    "GuidedVAE of classes": lambda: with_holes(
        lv.GuidedVAE(5, 6, [2, 4], 9),
        table(),
        classes(2, 4).where(torch.rand(ROWS, 2) < 0.8, torch.nan),
    ),
    "UnsupervisedGuidedVAE": lambda: Specimen(lv.UnsupervisedGuidedVAE(IMAGE, 6, 9), images()),
}
ZOO = BUILT_IN | {
    "convolutional VAE": lambda: Specimen(lv.VAE(48, 6, **conv_networks()), images()),
    "convolutional CVAE": lambda: Specimen(
        lv.CVAE(IMAGE, 6, 3, learned_prior=True, **conv_networks()), images(), classes(3)[:, 0]
    ),
    "convolutional GuidedVAE": lambda: Specimen(
        lv.GuidedVAE(IMAGE, 6, 2, **conv_networks()), images(), classes(2, 2)
    ),
    "convolutional UnsupervisedGuidedVAE": lambda: Specimen(
        lv.UnsupervisedGuidedVAE(IMAGE, 6, **conv_networks()), images()
    ),
}


def make(name):
    torch.manual_seed(0)
    return ZOO[name]()


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(
        first.state_dict(), second.state_dict(), rtol=tolerance, atol=tolerance
    )


def flat_parameters(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().double()


def assert_paths_agree(name, kind, prepare, tolerance=2e-4, **options):
    """`fit` takes that kind of path, and ends where the eager one does.

    A recorded step computes in float32 even under autocast, so its eager twin does too.
    """
    fast, eager = make(name), make(name)
    for specimen in (fast, eager):
        torch.manual_seed(1)
        prepare(specimen.model)
    start = flat_parameters(eager.model)
    options = {"beta": lv.linear_beta(2, start=0.1), **options}
    plain = {"fast": False, "capture": None} | ({"autocast": None} if kind == "recorded" else {})
    found, expected = fast.fit(**options), eager.fit(**options | plain)
    assert (found.path.kind, expected.path.kind) == (kind, "eager"), found.path
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert_same_weights(fast.model, eager.model, tolerance)
    # Half precision's tolerance is more than the weights move, so their movements must agree too.
    moved, expected_move = (flat_parameters(each.model) - start for each in (fast, eager))
    assert (moved - expected_move).norm() < 0.2 * expected_move.norm()
