"""Other people's programs, as deploy/install-tools.sh or the machine provides them."""

import os
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]


def program(name):
    folders = os.pathsep.join([str(ROOT / "build/tools/bin"), os.environ["PATH"]])
    path = shutil.which(name, path=folders)
    assert path, f"{name} is not on PATH. Run deploy/install-tools.sh."
    return path
