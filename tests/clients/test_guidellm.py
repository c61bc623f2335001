"""guidellm's command, with its synthetic prompts."""

import json
import subprocess
import sys
from pathlib import Path


def test_a_run_gets_the_lengths_that_it_asks_for(real, tmp_path):
    command = [
        *(Path(sys.executable).with_name("guidellm"), "run"),
        *("--backend", f"kind=openai_http,target={real.url}"),
        *("--profile", "kind=concurrent,streams=2"),
        *("--constraint", "kind=max_requests,count=4"),
        *("--data", "kind=synthetic_text,prompt_tokens=16,output_tokens=8"),
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    [benchmark] = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert not benchmark["requests"]["errored"]
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [8] * 4
