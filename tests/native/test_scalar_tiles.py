"""The stand-in for AMX's tiles faults where the processor does, so what passes on it is valid."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "kernels" / "instep_kernels" / "cpu" / "src"


def test_the_rules_of_the_configuration_and_the_layout_of_a_product(tmp_path):
    program = tmp_path / "scalar_tiles"
    files = [HERE / "scalar_tiles.cpp", SOURCES / "matrix_units" / "scalar_tiles.cpp"]
    subprocess.run(["c++", "-std=c++20", "-I", SOURCES, *files, "-o", program], check=True)

    printed = subprocess.check_output([program], text=True)

    assert dict(line.split(": ") for line in printed.splitlines()) == {
        "right": "runs",
        "palette 2": "unknown palette",
        "no bytes": "a tile has only one dimension",
        "odd bytes": "a tile's rows are not whole words",
        "one tile twice": "a product names a tile twice",
        **dict.fromkeys(["reserved", "ninth tile"], "a reserved byte is set"),
        **dict.fromkeys(["17 rows", "68 bytes"], "a tile is too large"),
        **dict.fromkeys(["palette 0", "unused tile", "released"], "a tile is not configured"),
        **dict.fromkeys(
            ["other rows", "other columns", "other depth"], "a product's shapes do not agree"
        ),
        "product": f"{1000 + 36} {-128 - 8} {-128 + 127} {128 * 128 - 127}",
    }
