from pathlib import Path

from nanobind.stubgen import StubGen

from instep_kernels import cpu
from instep_kernels.cpu import _native


def test_the_type_stub_describes_the_built_extension():
    generator = StubGen(_native, quiet=True)
    generator.put(_native)
    stub = Path(cpu.__file__).with_name("_native.pyi")
    assert stub.read_text() == generator.get(), "run `make stubs`"
