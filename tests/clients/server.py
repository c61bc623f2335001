"""The server under the clients' tests. It runs in .venv, as `server KIND`: one of `KINDS`.

It prints its address. Then each line of input is a list of answers for the scripted model to give
next, or null, and is answered with the prompts since the last list. All lines are JSON.
"""

import contextlib
import json
import sys

from tests.support.fake_worker import MODEL
from tests.support.scripted import serve_scripted
from tests.support.server import serve


@contextlib.contextmanager
def serve_real():
    from tests.support.local import serve_local  # The scripted model starts without torch.

    with serve_local(MODEL) as served:
        yield served, None


@contextlib.contextmanager
def serve_several():
    others = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    with serve(MODEL, *others, "--threads", 1, "--cache-tokens", 8192) as server:
        yield server, None


KINDS = {"scripted": serve_scripted, "real": serve_real, "several": serve_several}


def main():
    with KINDS[sys.argv[1]]() as (served, model):
        print(json.dumps(served.url), flush=True)
        for line in sys.stdin:
            if (answers := json.loads(line)) is not None:
                model.say(*answers)
            print(json.dumps(model.prompts), flush=True)


if __name__ == "__main__":
    main()
