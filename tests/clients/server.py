"""The server under the clients' tests. It runs in .venv, as `server scripted` or `server real`.

It prints its address. Then each line of input is a list of answers for the scripted model to give
next, or null, and is answered with the prompts since the last list. All lines are JSON.
"""

import contextlib
import json
import sys

from tests.support.fake_worker import MODEL
from tests.support.scripted import serve_scripted


@contextlib.contextmanager
def serve_real():
    from tests.support.local import serve_local  # The scripted model starts without torch.

    with serve_local(MODEL) as served:
        yield served, None


def main():
    with serve_real() if sys.argv[1] == "real" else serve_scripted() as (served, model):
        print(json.dumps(served.url), flush=True)
        for line in sys.stdin:
            if (answers := json.loads(line)) is not None:
                model.say(*answers)
            print(json.dumps(model.prompts), flush=True)


if __name__ == "__main__":
    main()
