"""Reads the files of a model's folder, and says in one line what is wrong with them."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from instep_core.checkpoint.gguf.file import StoredTensor
from instep_core.errors import ConfigError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# Where ModelOpt and AutoGPTQ may have put `quantization_config`, and the method that each implies.
QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
TIKTOKEN = "tiktoken.model"
VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "tekken.json",
    TIKTOKEN,
)

_TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
# A tokenizer's settings may name another file for each version of transformers.
_PIPELINE = re.compile(r"tokenizer(\.[\d.]+)?\.json")
_ADAPTER_CONFIG = "adapter_config.json"
_LFS_POINTER = b"version https://git-lfs"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark and with plain line ends."""
    try:
        refuse_lfs_pointer(path)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8 or fetch it again."
        ) from error
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error


def read_bytes(path: Path) -> bytes:
    try:
        refuse_lfs_pointer(path)
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{path} is not valid JSON: {one_line(error)}. Repair it or fetch it again."
        ) from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} holds a {type(value).__name__}; expected a JSON object.")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_preprocessor_config(folder: Path) -> dict[str, Any]:
    """Newer saves nest the image processor's settings in the processor's; those win."""
    nested = read_optional_json(folder / "processor_config.json").get("image_processor")
    if isinstance(nested, dict):
        return nested
    return read_optional_json(folder / "preprocessor_config.json")


def with_quantization(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Adds the `quantization_config` that some libraries keep in a file of its own.

    The file also serves where config.json's copy does not name its method, as in older uploads.
    """
    given = config.get("quantization_config")
    if given and (not isinstance(given, dict) or given.get("quant_method")):
        return config
    for name, method in QUANTIZATION_FILES.items():
        if (folder / name).is_file():
            settings = {"quant_method": method, **read_json(folder / name)}
            return config | {"quantization_config": settings}
    return config


def read_generation_config(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Without that file, transformers looks for its settings in config.json, at both levels."""
    if (folder / GENERATION_CONFIG).exists():
        return read_json(folder / GENERATION_CONFIG)
    settings = [*text_config(config).items(), *config.items()]
    return {name: value for name, value in settings if value is not None}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def list_files(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise ConfigError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def tokenizer_names(available: Collection[str]) -> list[str]:
    """Which files decide the tokenizer."""
    vocabulary = sorted(filter(_PIPELINE.fullmatch, available))
    if "tokenizer.json" not in available:
        vocabulary += [*VOCABULARIES, "merges.txt"]
    return [name for name in (*_TOKENIZER_SETTINGS, *vocabulary) if name in available]


def refuse_adapter(model: str, available: Collection[str]) -> None:
    """transformers would apply it, so the weights beside it are another model."""
    weights = sorted(name for name in available if name.startswith("adapter_model."))
    if _ADAPTER_CONFIG in available and weights:
        raise ConfigError(
            f"Model {model!r} has an adapter ({_ADAPTER_CONFIG} and {weights[-1]}), and is no "
            "base model. Name the base, in a folder without those two files, and add "
            "--lora NAME=SOURCE for the adapter."
        )


def named_weights(model: str, config: Mapping[str, Any]) -> str | None:
    """The file or index that config.json names in place of the usual ones."""
    name = config.get("transformers_weights")
    if name is None or (isinstance(name, str) and _is_shard_name(name.removesuffix(".index.json"))):
        return name
    raise ConfigError(
        f"transformers_weights in {CONFIG} of {model!r} is {name!r}; "
        "expected a .safetensors file, or an index of them, inside the model's folder."
    )


def weight_names(
    model: str, folder: Path, available: Collection[str], named: str | None = None
) -> list[str]:
    """Which files hold the weights. An index that is `available` must already be in `folder`."""
    if named is not None:
        if named not in available and not (folder / named).is_file():
            raise ConfigError(
                f"Model {model!r} lacks {named!r}, which transformers_weights in {CONFIG} names."
            )
        return _shard_names(folder / named) if named.endswith(".json") else [named]
    if WEIGHTS in available:
        return [WEIGHTS]
    if WEIGHT_INDEX in available:
        return _shard_names(folder / WEIGHT_INDEX)
    found = f"Model {model!r} has neither {WEIGHTS} nor {WEIGHT_INDEX}"
    if any(name.endswith(".safetensors") for name in available):
        raise ConfigError(f"{found}. Fetch the index that lists its safetensors files.")
    if pickles := sorted(name for name in available if name.endswith(_PICKLE_SUFFIXES)):
        raise ConfigError(
            f"{found}, only pickled weights ({pickles[0]}), which can run code when loaded. "
            "Convert them to safetensors."
        )
    raise ConfigError(f"{found}. Use a model with weights in the safetensors format.")


def missing_shard(model: str, name: str) -> ConfigError:
    return ConfigError(
        f"Model {model!r} lacks {name!r}, which {WEIGHT_INDEX} lists. "
        "Fetch that file, or use a complete copy of the model."
    )


def check_weight_file(path: Path) -> None:
    """Compares the header with the file's size; no tensor is read."""
    try:
        refuse_lfs_pointer(path)
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise ConfigError(
            f"{path} is damaged or cut off: {one_line(error)}. Delete it and fetch it again."
        ) from error
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {one_line(error)}.") from error


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Of a safetensors file that has been checked. The library would keep it mapped whole."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, listed in header.items():
        first, end = listed["data_offsets"]
        shape = tuple(listed["shape"])
        tensors[name] = StoredTensor(listed["dtype"], shape, path, start + first, end - first)
    return tensors


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ConfigError(f"{index} has no 'weight_map' of tensors to files. Fetch it again.")
    for name in weight_map.values():
        if not _is_shard_name(name):
            raise ConfigError(
                f"{index} lists {name!r}; expected a .safetensors file inside the model's folder."
            )
    return sorted(set(weight_map.values()))


def _is_shard_name(name: object) -> bool:
    # Judged by spelling, as every file in the hub's cache is a link that leaves its folder.
    if not isinstance(name, str) or not name.isprintable() or "\\" in name:
        return False
    path = PurePosixPath(name)
    return path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ConfigError(
                f"{path} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in the model's folder."
            )
