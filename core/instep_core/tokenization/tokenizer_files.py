"""The `tokenizers` pipeline that transformers builds from a model's files, built only once."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import tokenizers

from instep_core.checkpoint.builds import BuildCache, has_transformers, run_builder
from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_folder import (
    CONFIG,
    TIKTOKEN,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    list_files,
    one_line,
    read_bytes,
    read_json,
    read_optional_json,
    tokenizer_names,
)
from instep_core.errors import ConfigError
from instep_core.tokenization import tiktoken_file, tokenizer_build

_CACHE = BuildCache("tokenizers", 512 * 2**20)
# All that AutoTokenizer takes from config.json. The rest is the worker's to judge.
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class PipelineSummary(NamedTuple):
    """What is slow to work out from a large pipeline."""

    size: int
    """One past the highest id."""
    sha256: str
    """Of its saved form."""


def read_pipeline(
    files: ModelFiles,
) -> tuple[tokenizers.Tokenizer, dict[str, str], PipelineSummary]:
    """The pipeline, the spellings of its named tokens, such as `bos_token`, and its summary."""
    sources = _read_sources(files)
    key = _key(sources)
    # A fresh build is read from its saved form too, so that it cannot differ from a cached one.
    if (built := _CACHE.read(key)) is None:
        built = _from_ranks(files, sources) if _has_ranks(sources) else _build(files, sources)
        _CACHE.write(key, built)
    line, _, saved = built.partition(b"\n")
    header = json.loads(line)
    summary = PipelineSummary(header["size"], hashlib.sha256(saved).hexdigest())
    return tokenizers.Tokenizer.from_buffer(saved), header["named_tokens"], summary


def _read_sources(files: ModelFiles) -> dict[str, bytes]:
    """The build sees these bytes and nothing else, so their hash names its result."""
    present = list_files(files.folder)
    if present.isdisjoint(VOCABULARIES):
        raise ConfigError(
            f"Model {files.name!r} has no {', '.join(VOCABULARIES[:-1])} or {VOCABULARIES[-1]}. "
            "Copy the tokenizer's files into its folder."
        )
    config = {key: files.config[key] for key in _CONFIG_KEYS if key in files.config}
    return {CONFIG: json.dumps(config).encode()} | {
        name: read_bytes(files.folder / name).removeprefix(_BYTE_ORDER_MARK)
        for name in tokenizer_names(present)
    }


def _key(sources: Mapping[str, bytes]) -> str:
    builder = Path(tokenizer_build.__file__).read_bytes()
    if _has_ranks(sources):
        builder = Path(tiktoken_file.__file__).read_bytes() + repr(tiktoken_file.SPLITTER).encode()
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in sources.items()}
    versions = [version("transformers"), tokenizers.__version__]
    return hashlib.sha256(builder + json.dumps([versions, hashes]).encode()).hexdigest()


def _has_ranks(sources: Mapping[str, bytes]) -> bool:
    """Whether a tiktoken file is the only vocabulary."""
    return sources.keys() & set(VOCABULARIES) == {TIKTOKEN}


def _from_ranks(files: ModelFiles, sources: Mapping[str, bytes]) -> bytes:
    settings = read_optional_json(files.folder / TOKENIZER_CONFIG)
    try:
        pipeline, named = tiktoken_file.load(sources[TIKTOKEN], settings)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _unloadable(files, one_line(error)) from error
    header = {"named_tokens": named, "size": pipeline.get_vocab_size()}
    return f"{json.dumps(header)}\n{pipeline.to_str()}".encode()


def _unloadable(files: ModelFiles, cause: str) -> ConfigError:
    return ConfigError(
        f"The tokenizer of {files.name!r} cannot be loaded: "
        f"{' '.join(cause.split()).rstrip('.')}. Repair its files, or fetch them again."
    )


def _build(files: ModelFiles, sources: Mapping[str, bytes]) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="instep-tokenizer-") as temporary:
            folder = Path(temporary)
            for name, data in sources.items():
                (folder / name).write_bytes(data)
            if has_transformers():
                tokenizer_build.build(folder)
            else:
                run_builder(f"the tokenizer of {files.name!r}", tokenizer_build.__file__, folder)
            built = (folder / tokenizer_build.RESULT).read_bytes()
    except OSError as error:
        raise ConfigError(
            f"The tokenizer of {files.name!r} cannot be built in the temporary folder: {error}. "
            "Make room there, or set TMPDIR."
        ) from error
    if cause := json.loads(built.partition(b"\n")[0]).get("error"):
        # transformers does not say which file is broken.
        for name in sources.keys() - {CONFIG}:
            if name.endswith(".json"):
                read_json(files.folder / name)
        raise _unloadable(files, cause)
    return built
