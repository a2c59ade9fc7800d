"""Installs slm into a new environment, as a user would, and tries every kind of command there.

python -m tests.install.environments unconstrained   # pip's choices, but with the torch of .venv
python -m tests.install.environments newest          # pip's choices, torch included
python -m tests.install.environments floors          # the lowest release that we allow of each dependency
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.install.journey import try_everything

ROOT = Path(__file__).parents[2]
TORCH_AND_ITS_LIBRARIES = ("torch", "triton", "nvidia-", "cuda-")


def borrow_torch(environment):
    """Link this environment's torch into the new one. pip then finds it installed and fetches no other."""
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    for package in distributions(path=[sysconfig.get_path("purelib")]):
        if canonicalize_name(package.name).startswith(TORCH_AND_ITS_LIBRARIES):
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(package.locate_file(name))


def install(environment, releases):
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    if releases == "floors":
        installer = ["uv", "pip", "install", "--python", python, "--resolution", "lowest-direct"]
        installer += ["--reinstall-package", "slm-cli"]  # uv's cache would miss edits to the source
    else:
        installer = ["pip", "--python", python, "install", "--no-compile"]
    if releases == "unconstrained":
        borrow_torch(environment)
    subprocess.run([sys.executable, "-m", *installer, "--quiet", ROOT], check=True)


def check_releases(environment, releases):
    """Show what was installed. A floor that other packages push up is one that nobody has tested."""
    listing = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "list", "--format=json"]
    installed = {
        canonicalize_name(package["name"]): Version(package["version"])
        for package in json.loads(subprocess.check_output(listing))
    }
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    for requirement in map(Requirement, declared):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        version = installed[canonicalize_name(requirement.name)]
        print(f"{requirement.name} {version}", flush=True)
        if releases == "floors":
            (floor,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
            assert Version(version.base_version) == Version(floor), f"Raise {requirement} to {version}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("releases", choices=["unconstrained", "newest", "floors"])
    releases = parser.parse_args().releases
    for name in ("PYTHONPATH", "PIP_CONSTRAINT", "UV_CONSTRAINT"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch:
        environment = Path(scratch, "environment")
        install(environment, releases)
        check_releases(environment, releases)
        assert list(environment.glob("lib/*/site-packages/slm_cli/py.typed"))
        try_everything(environment / "bin/slm", Path(scratch))
    print(f"The install works ({releases}).")


if __name__ == "__main__":
    main()
