"""The models that are timed, described once for every contender."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lvae_fast as lv


class Recipe(NamedTuple):
    kind: str  # "VAE", "CVAE", "GuidedVAE" or "UnsupervisedGuidedVAE"
    data: int
    hidden: int
    latent: int
    likelihood: str
    labels: int = 0  # classes or attributes
    learned_prior: bool = False
    batch: int = 128

    def __str__(self) -> str:
        labels = {"CVAE": f", {self.labels} classes", "GuidedVAE": f", {self.labels} attributes"}
        return (
            f"{self.kind} {self.data}-{self.hidden}-{self.hidden}, latent {self.latent}, "
            f"{self.likelihood}"
            + labels.get(self.kind, "")
            + (", learned prior" if self.learned_prior else "")
        )

    @property
    def classes(self) -> int:
        return self.labels if self.kind == "CVAE" else 0

    @property
    def has_many_classes(self) -> bool:
        """Whether the peers look a class's weights up, and do not multiply by its one-hot code."""
        return self.classes > 100

    @property
    def has_spread(self) -> bool:
        """Whether the likelihood learns a log variance or a log dispersion for each feature."""
        return self.likelihood in ("gaussian", "negative_binomial")

    def label(self) -> str:
        return f"{self}, batch {self.batch}"

    def widths(self) -> tuple[list[int], list[int]]:
        """The encoder's and the decoder's."""
        hidden = [self.hidden] * 2
        return [self.data + self.classes, *hidden, 2 * self.latent], [
            self.latent + self.classes,
            *hidden,
            self.data,
        ]

    def flops(self) -> int:
        """In the products of one step of the encoder and decoder, and of any adversaries."""
        networks = [*self.widths()]
        if self.kind == "GuidedVAE":
            networks += [[self.latent + self.labels, 64, 64, 1]] * self.labels
        products = sum(a * b for widths in networks for a, b in itertools.pairwise(widths))
        return self.batch * (6 * products - 2 * networks[0][0] * self.hidden)

    def ours(self) -> Any:
        options = {"hidden": self.hidden, "likelihood": self.likelihood}
        if self.kind == "UnsupervisedGuidedVAE":
            return lv.UnsupervisedGuidedVAE(
                (1, math.isqrt(self.data), math.isqrt(self.data)), self.latent, **options
            )
        if self.learned_prior:
            options["learned_prior"] = True
        return getattr(lv, self.kind)(
            self.data, self.latent, *[self.labels] * bool(self.labels), **options
        )

    def rows(self, steps: int, device: torch.device) -> tuple[Tensor, Tensor]:
        n = steps * self.batch
        x = torch.rand(n, self.data, device=device)
        if self.likelihood in ("poisson", "negative_binomial"):
            x = torch.poisson(4 * x)
        if self.kind == "GuidedVAE":
            return x, torch.rand(n, self.labels, device=device).round()
        return x, torch.randint(max(self.labels, 1), (n,), device=device)


SMALL = Recipe("CVAE", 2, 128, 2, "squared_error", 2)
GUIDED = Recipe("GuidedVAE", 64, 128, 16, "bernoulli", 3)
LARGE = Recipe("CVAE", 784, 400, 20, "bernoulli", 10)
COUNTS = Recipe("CVAE", 2000, 128, 10, "negative_binomial", 8)
MAIN = [SMALL, GUIDED, GUIDED._replace(labels=10), LARGE]
OTHER_SIZES = [
    *(recipe._replace(batch=batch) for recipe in (SMALL, GUIDED, LARGE) for batch in (32, 4096)),
    Recipe("CVAE", 3, 101, 3, "squared_error", 5, batch=100),
    Recipe("GuidedVAE", 75, 150, 13, "bernoulli", 5, batch=200),
    Recipe("CVAE", 613, 333, 21, "bernoulli", 7, batch=500),
]
FAMILY = [
    Recipe("CVAE", 64, 128, 8, "bernoulli", 1000),
    Recipe("VAE", 64, 128, 8, "gaussian"),
    Recipe("VAE", 1000, 128, 10, "negative_binomial"),
    Recipe("CVAE", 64, 128, 8, "gaussian", 10, learned_prior=True),
    Recipe("GuidedVAE", 64, 128, 16, "gaussian", 3),
    Recipe("UnsupervisedGuidedVAE", 576, 128, 10, "bernoulli"),
]
