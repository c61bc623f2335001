"""Records the cases that this numerics version's file lacks. It never changes a recorded one."""

import json
import tempfile
from pathlib import Path

from tests.golden.models import CASES, bits
from tests.golden.test_bits import RECORD, named_engine_id


def main():
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    with tempfile.TemporaryDirectory() as root:
        for index, case in enumerate(CASES):
            if case not in record:
                record[case] = bits(case, Path(root, str(index)))
        record.setdefault("engine id", named_engine_id(Path(root, "named")))
    RECORD.write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
