"""The bounded activations that a user's decoder may end in.

A decoder should give the likelihood's unbounded output, such as logits. One that ends in a bounded
activation was written to give means, so a likelihood either reads it so or refuses it.
"""

import math
from typing import NamedTuple


class Ending(NamedTuple):
    name: str
    most: float

    def refusal(self, reason: str, output: str) -> ValueError:
        return ValueError(
            f"the decoder ends in {self.name}, {reason}. Remove that activation, so that the "
            f"decoder gives {output}"
        )


SIGMOID = Ending("Sigmoid", 1)
SOFTMAX = Ending("Softmax", 1)
LOG_SOFTMAX = Ending("LogSoftmax", 0)
# By the name of a layer or an autograd node. Files hold positions in it, so only add at its end.
ENDINGS = {
    "sigmoid": SIGMOID,
    "hardsigmoid": Ending("Hardsigmoid", 1),
    "softmax": SOFTMAX,
    "logsoftmax": LOG_SOFTMAX,
    "tanh": Ending("Tanh", 1),
    "relu": Ending("ReLU", math.inf),
    "softplus": Ending("Softplus", math.inf),
    "exp": Ending("exp", math.inf),
}
