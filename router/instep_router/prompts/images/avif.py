"""Decodes an AVIF image in a child process, within limits on memory and processor time.

The size in an AVIF header does not bound the work: libavif decodes whatever frames the file holds,
and scales them to that size. A file of a few kilobytes can so take gigabytes.

The child runs this file as a script, so it imports nothing of the project.
"""

import contextlib
import io
import resource
import subprocess
import sys

from PIL import AvifImagePlugin, Image

_CPU_SECONDS = 30
BASE_BYTES = 128 * 2**20
# Four 16-bit planes, the decoder's working copies of them, and the 8-bit result with its copies.
_BYTES_PER_PIXEL = 40


def read_pixels(header: Image.Image, data: bytes) -> Image.Image:
    """The first frame of `data`, which `header` was opened from, with its metadata."""
    memory = BASE_BYTES + 3 * len(data) + _BYTES_PER_PIXEL * header.width * header.height
    # -P keeps this folder off the child's path, where its files would hide other modules.
    command = [sys.executable, "-P", __file__, str(memory)]
    # Its own session, so that Ctrl-C lets a request finish while the server drains.
    child = subprocess.run(command, input=data, capture_output=True, start_new_session=True)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(cause or f"decoding it was stopped by signal {-child.returncode}")
    image = Image.frombytes(header.mode, header.size, child.stdout)
    image.info = dict(header.info)
    return image


def _decode_standard_input(memory: int) -> None:
    limits = {
        resource.RLIMIT_DATA: memory,
        resource.RLIMIT_CPU: _CPU_SECONDS,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # A stricter limit is already set.
            resource.setrlimit(kind, (limit, limit))
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # The workers need the other cores.
    with AvifImagePlugin.AvifImageFile(io.BytesIO(sys.stdin.buffer.read())) as image:
        sys.stdout.buffer.write(image.tobytes())


if __name__ == "__main__":
    _decode_standard_input(int(sys.argv[1]))
