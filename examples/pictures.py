"""Learns to draw new pictures from a folder that has a subfolder of pictures for each class."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import lvae_fast as lv
from lvae_fast import plots

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--size", type=int, default=64, help="the side of the square that is kept")
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--output", type=Path, default=Path("lvae-fast-output"))
options = parser.parse_args()

suffixes, square = Image.registered_extensions(), (options.size, options.size)
paths = sorted(path for path in options.folder.glob("*/*") if path.suffix.lower() in suffixes)
if not paths:
    parser.error(f"the subfolders of {options.folder} have no pictures")
x = np.stack([ImageOps.fit(Image.open(path).convert("RGB"), square) for path in paths])
y = [path.parent.name for path in paths]

model = lv.CVAE.for_data(x, y)
lv.fit(model, x, y, epochs=options.epochs)
model.save(options.output / "pictures.safetensors")
plots.samples(model).savefig(options.output / "pictures.png")
