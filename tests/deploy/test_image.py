"""What can be known of the image with no container engine."""

import re
import tomllib
from pathlib import PurePath

import yaml

from tests.support.programs import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_build_sees_all_that_the_wheel_needs():
    kept = set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    build = PROJECT["tool"]["scikit-build"]
    paths = [
        *build["wheel"]["packages"],
        build["cmake"]["source-dir"],
        PROJECT["project"]["readme"],
    ]
    assert kept == {"pyproject.toml", "constraints.txt", *(PurePath(p).parts[0] for p in paths)}


def test_its_extras_exist():
    extras = set(",".join(re.findall(r"EXTRAS=([\w,]+)", DOCKERFILE)).split(","))
    assert extras == {"gpu", "otel"} <= PROJECT["project"]["optional-dependencies"].keys()


def test_what_it_installs_is_pinned():
    def name(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    project = PROJECT["project"]
    extras = project["optional-dependencies"]
    pins = re.findall(r"^\S+==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    wanted = [*project["dependencies"], *extras["gpu"], *extras["otel"]]
    assert set(map(name, wanted)) - set(map(name, pins)) == set()


def test_its_user_is_the_charts():
    pod = yaml.safe_load((ROOT / "helm/values.yaml").read_text())["podSecurityContext"]
    assert f"\nUSER {pod['runAsUser']}:{pod['runAsGroup']}\n" in DOCKERFILE
