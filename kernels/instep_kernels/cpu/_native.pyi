from collections.abc import Callable, Iterable, Sequence
import enum
from typing import Annotated

import numpy
from numpy.typing import NDArray


def supported_isas() -> list[str]: ...

class Fetching(enum.Enum):
    once = 0

    dense = 1

    sparse = 2

    interleaved = 3

class Device:
    def __init__(self, isa: str, threads: int) -> None: ...

    @property
    def fetching(self) -> Fetching: ...

    @fetching.setter
    def fetching(self, arg: Fetching, /) -> None: ...

    @property
    def shared_reads(self) -> int: ...

    @property
    def split_teams(self) -> int: ...

    @property
    def ops_run(self) -> int: ...

class Tensor:
    @property
    def width(self) -> int: ...

    def columns(self, arg0: int, arg1: int, /) -> Tensor: ...

class Vector:
    def __init__(self, values: Annotated[NDArray[numpy.float32], dict(order='C', device='cpu', writable=False)]) -> None: ...

class Program:
    def __init__(self) -> None: ...

    def finish(self, arg: Sequence[Tensor], /) -> None: ...

    def run(self, arg0: Device, arg1: object, /) -> list[Annotated[NDArray[numpy.float32], dict(shape=(None, None))]]: ...

    def communicate(self, x: Tensor, width: int, fill: Callable) -> Tensor: ...

    def input(self, arg0: int, arg1: int, /) -> Tensor: ...

    def embed(self, table: Weight, first: int | None = None) -> Tensor: ...

    def project(self, x: Tensor, weights: Sequence[Weight], handover: Handover | None = None) -> list[Tensor]: ...

    def project_heads(self, arg0: Tensor, arg1: Sequence[Weight], /) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Vector | None, epsilon: float, size: int | None) -> Tensor: ...

    def layer_norm(self, arg0: Tensor, arg1: Vector, arg2: Vector, arg3: float, /) -> Tensor: ...

    def pairwise(self, arg0: Tensor, arg1: Tensor, arg2: Pairing, /) -> Tensor: ...

    def activate(self, arg0: Tensor, arg1: Activation, /) -> Tensor: ...

    def gate(self, arg0: Tensor, arg1: Tensor, arg2: Activation, /) -> Tensor: ...

    def scale(self, arg0: Tensor, arg1: float, /) -> Tensor: ...

    def clamp(self, arg0: Tensor, arg1: float, arg2: float, /) -> Tensor: ...

    def concat(self, arg: Sequence[Tensor], /) -> Tensor: ...

    def place_images(self, arg: Tensor, /) -> Tensor: ...

    def rotary_angles(self, arg0: Vector, arg1: float, /) -> Tensor: ...

    def multimodal_angles(self, arg0: Vector, arg1: float, arg2: int, arg3: int, /) -> Tensor: ...

    def rotate(self, arg0: Tensor, arg1: Tensor, arg2: int, arg3: int, /) -> Tensor: ...

    def rotate_pairs(self, arg0: Tensor, arg1: Tensor, arg2: int, /) -> Tensor: ...

    def store_kv(self, arg0: Tensor, arg1: Tensor, arg2: KvLayer, /) -> None: ...

    def store_latent(self, arg0: Tensor, arg1: KvLayer, /) -> None: ...

    def attend(self, queries: Tensor, layer: KvLayer, scale: float, bidirectional: bool, sinks: Vector | None = None) -> Tensor: ...

    def store_rows(self, arg0: Tensor, arg1: RowLayer, /) -> None: ...

    def previous_rows(self, arg: RowLayer, /) -> Tensor: ...

    def select_outputs(self, arg: Tensor, /) -> Tensor: ...

    def convolve(self, x: Tensor, taps: Vector, bias: Vector | None, silu: bool, state: StateLayer) -> Tensor: ...

    def mamba2(self, arg0: Tensor, arg1: Tensor, arg2: Tensor, arg3: Tensor, arg4: Decay, arg5: tuple[float, float], arg6: Vector, arg7: int, arg8: StateLayer, /) -> Tensor: ...

    def gated_delta(self, arg0: Tensor, arg1: Tensor, arg2: Tensor, arg3: Tensor, arg4: Tensor, arg5: Decay, arg6: int, arg7: bool, arg8: StateLayer, /) -> Tensor: ...

    def deinterleave(self, arg0: Tensor, arg1: int, /) -> tuple[Tensor, Tensor]: ...

    def route(self, logits: Tensor, chosen: int, scoring: Scoring, selection_bias: Vector | None, groups: int, chosen_groups: int, renormalize: bool, scale: float, expert_scales: Vector | None) -> Tensor: ...

    def experts(self, arg0: Tensor, arg1: Tensor, arg2: Sequence[Weight], arg3: Sequence[Weight], arg4: Sequence[Weight], arg5: Activation | ClampedSwiglu, /) -> Tensor: ...

    def experts_up(self, arg0: Tensor, arg1: Tensor, arg2: Sequence[Weight], arg3: Sequence[Weight], arg4: int, arg5: Activation | ClampedSwiglu, /) -> Tensor: ...

    def experts_down(self, arg0: Tensor, arg1: Tensor, arg2: Sequence[Weight], /) -> Tensor: ...

    def look_up(self, arg0: Weight, arg1: Tensor, /) -> Tensor: ...

    def pool(self, arg0: Tensor, arg1: Pooling, /) -> Tensor: ...

    def attend_spans(self, queries: Tensor, keys: Tensor, values: Tensor, head_size: int, scale: float, bias: Vector | None) -> Tensor: ...

    def add_low_rank(self, table: AdapterTable, x: Tensor, handover: Handover, sites: Sequence[int], results: Sequence[Tensor]) -> None: ...

    def add_low_rank_lookup(self, table: AdapterTable, site: int, first_token: int, result: Tensor) -> None: ...

class Format(enum.Enum):
    float32 = 0

    float16 = 1

    bfloat16 = 2

    q8_0 = 3

    q4_0 = 4

    q4_1 = 5

    q5_0 = 6

    q5_1 = 7

    q4_k = 8

    q5_k = 9

    q6_k = 10

    q2_k = 11

    q3_k = 12

    iq4_nl = 13

    iq4_xs = 14

    mxfp4 = 15

    nvfp4 = 16

    i4 = 17

    i8 = 18

    i4z = 19

    i8z = 20

class Weight:
    def __init__(self, format: Format, outputs: int, inputs: int, group: int = 32, scale: float = 1.0) -> None: ...

    @property
    def quantized(self) -> bool: ...

    @property
    def bytes(self) -> int: ...

    def pack(self, device: Device, memory: Annotated[NDArray[numpy.uint8], dict(order='C', device='cpu')], rows: Annotated[NDArray[numpy.uint8], dict(order='C', device='cpu', writable=False)], source: Format, bias: Vector | None, order: Annotated[NDArray[numpy.int32], dict(order='C', device='cpu', writable=False)] | None = None) -> None: ...

class Handover:
    def __init__(self) -> None: ...

class KvFormat(enum.Enum):
    float32 = 0

    float16 = 1

    q8_0 = 2

    int16 = 3

class KvLayer:
    def __init__(self, pages: Annotated[NDArray[numpy.uint8], dict(shape=(None, None), order='C', device='cpu')], offset: int, group: int, heads: int, head_size: int, window: int, format: KvFormat, first_position: int = 0, sees_own: bool = True, latent: int = 0) -> None: ...

class RowLayer:
    def __init__(self, pages: Annotated[NDArray[numpy.uint8], dict(shape=(None, None), order='C', device='cpu')], offset: int, group: int, width: int, bfloat: bool) -> None: ...

class Pairing(enum.Enum):
    add = 0

    multiply = 1

class Activation(enum.Enum):
    silu = 0

    gelu_tanh = 1

    relu2 = 2

    sigmoid = 3

    tanh = 4

    gelu = 5

class StateLayer:
    def __init__(self, slots: Annotated[NDArray[numpy.uint8], dict(shape=(None, None), order='C', device='cpu')], offset: int, size: int) -> None: ...

class Decay:
    def __init__(self, arg0: Vector, arg1: Vector, /) -> None: ...

class Scoring(enum.Enum):
    softmax = 0

    sigmoid = 1

class ClampedSwiglu:
    def __init__(self, slope: float, limit: float) -> None: ...

class Pooling(enum.Enum):
    mean = 0

    mean_sqrt_len = 1

    weighted_mean = 2

    max = 3

    last = 4

class LowRank:
    def __init__(self, format: Format, outputs: int, rank: int, inputs: int, scale: float, down: Annotated[NDArray[numpy.uint8], dict(order='C', device='cpu', writable=False)], up: Annotated[NDArray[numpy.uint8], dict(order='C', device='cpu', writable=False)], affine: Annotated[NDArray[numpy.uint8], dict(order='C', device='cpu', writable=False)]) -> None: ...

class AdapterTable:
    def __init__(self, sites: int, slots: int) -> None: ...

    def put(self, slot: int, updates: Sequence[LowRank | None]) -> None: ...

def sample(arg0: Device, arg1: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], arg2: Iterable, /) -> list: ...

def detect_matrix_unit() -> tuple[str, str] | None: ...

def start_matrix_unit(name: str, isa: str) -> None: ...

def stop_matrix_unit() -> None: ...

def matrix_unit_of(arg: str, /) -> str | None: ...

def unit_panels() -> int: ...

def plant_tile_fault(arg: bool, /) -> None: ...
