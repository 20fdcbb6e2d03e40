"""p(x | the decoder's output). Each likelihood is a class, in a file of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..ops import checks
from .base import Likelihood, Target
from .bernoulli import Bernoulli
from .gaussian import Gaussian
from .negative_binomial import NegativeBinomial
from .pixels import Pixels
from .poisson import Poisson
from .squared_error import SquaredError
from .table import Table

__all__ = ["LIKELIHOODS", "Likelihood", "LikelihoodChoice", "Target", "make_likelihood"]

LIKELIHOODS: dict[str, type[Likelihood]] = {
    kind.name: kind
    for kind in (SquaredError, Gaussian, Bernoulli, Pixels, Poisson, NegativeBinomial, Table)
}
LikelihoodChoice = str | Mapping[str, Any] | Likelihood


def make_likelihood(choice: LikelihoodChoice, shape: Sequence[int]) -> Likelihood:
    """The likelihood for rows of that shape, from its name or its `config()`."""
    if isinstance(choice, Likelihood):
        return choice
    options: dict[str, Any] = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
    name = options.pop("name", None)
    checks.choice("likelihood", name, tuple(LIKELIHOODS))
    return LIKELIHOODS[name](shape, **options)
