"""The lowest version that the project declares of each dependency, as pip constraints."""

import re
import tomllib
from pathlib import Path


def floors():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = (each for name, each in project["optional-dependencies"].items() if name != "dev")
    declared = [*project["dependencies"], *(requirement for each in extras for requirement in each)]
    found = (
        re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", each) for each in declared if "batchscope" not in each
    )
    return "".join(f"{each[1]}=={each[2]}\n" for each in found)


if __name__ == "__main__":
    print(floors(), end="")
