"""Maps one stored tensor into memory, so that its pages leave this process when it is dropped."""

import mmap

import numpy as np
import torch
from numpy.typing import NDArray

from instep_core.checkpoint.gguf.file import StoredTensor
from instep_core.errors import ConfigError

FLOAT_KINDS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def map_tensor(stored: StoredTensor, dtype: torch.dtype) -> torch.Tensor:
    data = map_bytes(stored)
    aligned = data.copy() if stored.offset % dtype.itemsize else data
    return torch.from_numpy(aligned).view(dtype).reshape(stored.shape)


def map_bytes(stored: StoredTensor) -> NDArray[np.uint8]:
    lead = stored.offset % mmap.ALLOCATIONGRANULARITY
    try:
        with stored.path.open("rb") as file:
            # A private mapping, since torch takes only memory that it could write to.
            pages = mmap.mmap(
                file.fileno(),
                lead + stored.size,
                access=mmap.ACCESS_COPY,
                offset=stored.offset - lead,
            )
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read the weights in {stored.path}: {error}. "
            "Check that the file is whole and that nothing is writing to it."
        ) from error
    return np.frombuffer(pages, np.uint8, stored.size, lead)
