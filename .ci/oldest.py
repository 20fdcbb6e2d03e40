"""Prints each dependency of pyproject.toml at the oldest version that it allows."""

from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["frames"], *extras["plot"]]:
    print(requirement.replace(">=", "=="))
