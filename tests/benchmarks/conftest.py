import pytest
from typer.testing import CliRunner

from benchmarks import __main__ as command_line
from benchmarks import record
from benchmarks.machine import Machine, processor_name


def machine(threads):
    return Machine(
        processor=processor_name(), threads=threads, bytes_per_second=1, operations_per_second=1
    )


@pytest.fixture(autouse=True)
def unmeasured_machine(monkeypatch):
    monkeypatch.setattr(record, "measure_machine", machine)


@pytest.fixture
def plan(monkeypatch):
    """The servers and workloads that a command line would measure."""
    planned = []

    async def note(record, servers, workloads, *rest):
        planned[:] = servers, workloads

    def plan(*arguments):
        peers = "LLAMA_SERVER", "LLAMA_GGUF", "VLLM_PYTHON", "OPENVINO_PYTHON", "OPENVINO_MODEL"
        unset = dict.fromkeys(peers)
        result = CliRunner().invoke(command_line.app, arguments, env=unset)
        assert result.exit_code == 0, result.output
        return planned

    monkeypatch.setattr(command_line, "measure_all", note)
    monkeypatch.setattr(command_line, "read_shape", lambda model, quantize: None)
    monkeypatch.setattr(command_line, "report", lambda records, picture: None)
    return plan
