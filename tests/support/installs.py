"""Virtual environments with only Lowsight's wheel and one extra's dependencies, symlinked from the test environment."""

import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = Path(__file__).parents[2]


def build_wheel(directory):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", directory]
    subprocess.run(command, cwd=PROJECT, check=True, capture_output=True)
    return next(directory.glob("*.whl"))


def install_wheel(wheel, extra, directory):
    """Return the environment's bin directory, as after `pip install "lowsight[extra]"`."""
    venv.create(directory, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel], check=True, capture_output=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    for package in resolve_dependencies(Distribution.at(next(site.glob("lowsight-*.dist-info"))), extra):
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / entry).exists():
                (site / entry).symlink_to(package.locate_file(entry))
    return directory / "bin"


def resolve_dependencies(lowsight, extra):
    distributions = {"lowsight": lowsight}
    visited = set()
    pending = [("lowsight", ""), ("lowsight", extra)]
    while pending:
        name, extra = key = pending.pop()
        if key not in visited:
            visited.add(key)
            distributions[name] = distributions.get(name) or distribution(name)
            for requirement in map(Requirement, distributions[name].requires or []):
                if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                    pending += [
                        (canonicalize_name(requirement.name), required_extra)
                        for required_extra in ("", *requirement.extras)
                    ]
    return [package for name, package in distributions.items() if name != "lowsight"]
