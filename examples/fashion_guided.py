"""Trains a Guided VAE on Fashion-MNIST as uint8, and measures its edits and leaks on test data."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import lvae_fast as lv
from lvae_fast import plots

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--tint", action="store_true", help="make each image pure red or pure blue")
parser.add_argument("--likelihood", help="in place of for_data's choice")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu", help="where to train, such as cuda")
parser.add_argument("--output", type=Path, default=Path("lvae-fast-output"))
options = parser.parse_args()
options.output.mkdir(parents=True, exist_ok=True)
names = ["footwear", "dimmed", "upside down"] + ["red"] * options.tint


def pictures(train: bool) -> tuple[Tensor, Tensor]:
    images, classes = lv.datasets.fashion_mnist(train)
    x, y = lv.datasets.fashion_attributes(images[:12000], classes[:12000], seed=int(not train))
    if options.tint:
        is_red = torch.rand(len(x), 1, generator=torch.Generator().manual_seed(5 + train)) < 0.5
        x = x * torch.cat([is_red, torch.zeros_like(is_red), ~is_red], 1)[:, :, None, None]
        y = torch.cat([y, is_red], 1)
    return (255 * x).round().byte(), y


(x, y), (test_x, test_y) = pictures(train=True), pictures(train=False)
torch.manual_seed(options.seed)
choices = {"likelihood": options.likelihood} if options.likelihood else {}
model = lv.GuidedVAE.for_data(x, y, **choices).to(options.device)
history = lv.fit(model, x, y, epochs=options.epochs)
print(f"on {options.device}, {history.path}")
print(lv.evaluate(model.cpu(), test_x, test_y))

# An edit counts when a separate classifier of pixels sees the new value.
judge = lv.MLP.from_widths([x[0].numel(), 128, 128, len(names)])
optimizer = torch.optim.Adam(judge.parameters(), fused=True)
steps = 100 * options.epochs
# Without the decay, the last batches move its verdicts on dimmed images by several points.
decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
balanced = torch.nn.BCEWithLogitsLoss(pos_weight=(~y).sum(0) / y.sum(0))
for rows in torch.randint(len(x), (steps, 128)):
    optimizer.zero_grad()
    balanced(judge(x[rows].flatten(1) / 255), y[rows].float()).backward()
    optimizer.step()
    decay.step()


def success(attribute: int, value: bool) -> Tensor:
    edited = model.edit(test_x[test_y[:, attribute] != value], attribute, value)
    return ((judge(edited.flatten(1) / 255)[:, attribute] > 0) == value).float().mean()


for t, name in enumerate(names):
    print(f"edits of {name}: {(success(t, True) + success(t, False)) / 2:.1%}")
plots.edits(model, test_x, names).savefig(options.output / "fashion_edits.png")
plots.latent_space(model, test_x, test_y).savefig(options.output / "fashion_latent.png")
