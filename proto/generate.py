"""Writes the Python code and type stubs for the .proto files, or checks that they are current."""

import argparse
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent / "instep_proto"
GENERATED = PACKAGE / "v1"


def generate() -> dict[str, str]:
    scripts = Path(sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *(sys.executable, "-m", "grpc_tools.protoc", "--proto_path=."),
            f"--plugin=protoc-gen-mypy={scripts / 'protoc-gen-mypy'}",
            f"--plugin=protoc-gen-mypy_grpc={scripts / 'protoc-gen-mypy_grpc'}",
            *(f"--{plugin}_out={folder}" for plugin in ("python", "grpc_python")),
            *(f"--{plugin}_out=quiet:{folder}" for plugin in ("mypy", "mypy_grpc")),
            *sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.proto")),
        ]
        if subprocess.run(command, cwd=PACKAGE, check=False).returncode:
            sys.exit("protoc failed; its message is above.")
        files = {path.name: path.read_text("utf-8") for path in Path(folder).rglob("*_pb2*")}
    # protoc names Python modules after the protocol's package, but `instep` is the top layer.
    module = re.compile(r"\binstep\.v1(?= import |\.\w+_pb2)")
    return {
        name: module.sub("instep_proto.v1", text)
        for name, text in files.items()
        if "_grpc" not in name or "Servicer_to_server" in text
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail if stale")
    check = parser.parse_args().check

    wanted = generate()
    found = {path.name: path.read_text("utf-8") for path in GENERATED.glob("*_pb2*")}
    stale = sorted(name for name in wanted | found if wanted.get(name) != found.get(name))
    if check and stale:
        sys.exit(f"Generated code is not current: {', '.join(stale)}. Run `make proto`.")
    for name in stale:
        if name in wanted:
            (GENERATED / name).write_text(wanted[name], "utf-8")
        else:
            (GENERATED / name).unlink()


if __name__ == "__main__":
    main()
