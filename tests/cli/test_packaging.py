import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def test_every_dependency_is_pinned_to_a_version_it_accepts():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pairs = [line.split("==") for line in lines if not line.startswith("#")]
    pins = {canonicalize_name(name): version for name, version in pairs}

    for text in project["dependencies"] + project["optional-dependencies"]["dev"]:
        requirement = Requirement(text)
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
    # Such a build is on no public index.
    assert not [version for version in pins.values() if "+" in version]


def test_the_kernels_folder_does_not_hide_the_package_that_transformers_needs():
    code = "from importlib.util import find_spec; print(find_spec('kernels').origin)"
    origin = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert Path(origin.strip()).parts[-3:] == ("site-packages", "kernels", "__init__.py")
