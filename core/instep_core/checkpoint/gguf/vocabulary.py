"""Builds from a GGUF file the `tokenizers` pipeline that gives llama.cpp's ids."""

import re
from collections.abc import Iterator, Mapping

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from instep_core.checkpoint.gguf.endings import ROLE_SPELLINGS, ending_spellings
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.splitters import SPLITTERS, Splitter
from instep_core.errors import ConfigError

# The format's types of token. Its package is not imported, since a bare GPU host lacks it.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_KEY = "tokenizer.ggml."
_KINDS = ("gpt2", "llama", "gemma4")
_LONGEST_PIECE = 256

# From our name for a token to the file's. Of two, the later is the newer, and wins.
_ROLES = (
    ("unk", "unknown"),
    ("pad", "padding"),
    ("fim_pre", "prefix"),
    ("fim_suf", "suffix"),
    ("fim_mid", "middle"),
    *((role, role) for role in ("bos", "eos", "eot", "eom")),
    *((f"fim_{part}",) * 2 for part in ("pre", "suf", "mid", "pad", "rep", "sep")),
)
_SENTENCEPIECE_ROLES = {"unk": 0, "bos": 1, "eos": 2}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
_IMAGE_TOKENS = {
    "<|image|>": "image_token",
    "<|image>": "boi_token",
    "<image|>": "eoi_token",
    "<image_soft_token>": "image_token",
    "<start_of_image>": "boi_token",
    "<end_of_image>": "eoi_token",
    "<image>": "image_token",
    "<fake_token_around_image>": "fake_image_token",
    "<global-img>": "global_image_token",
}


def check_vocabulary(file: GgufFile) -> None:
    """Refuses quickly what `read_pipeline` could not build, or the model could not embed."""
    if (kind := file.get(f"{_KEY}model", str)) not in _KINDS:
        raise ConfigError(
            f"The tokenizer {kind!r} of {file.path} is not supported; "
            f"expected one of {', '.join(_KINDS)}."
        )
    if kind == "gpt2" and (name := file.get(f"{_KEY}pre", str, "default")) not in SPLITTERS:
        raise ConfigError(
            f"The pre-tokenizer {name!r} of {file.path} is not supported; expected one of "
            f"{', '.join(SPLITTERS)}. Serve the model from its safetensors files instead."
        )
    count, rows = len(_tokens(file)), file.shape("token_embd.weight", 2)[0]
    if count > rows:
        raise file.invalid(f"it has {count} tokens, and embeddings for {rows}")
    _roles(file)


def token_id(file: GgufFile, spelling: str) -> int | None:
    tokens = _tokens(file)
    return tokens.index(spelling) if spelling in tokens else None


def end_token_ids(file: GgufFile) -> list[int]:
    tokens, roles = _tokens(file), _roles(file)
    endings = ending_spellings(set(tokens), set(_added(file).values()))
    for role, spellings in ROLE_SPELLINGS.items():
        if role not in roles:
            endings.update(spellings)
    spelt = (i for i, token in enumerate(tokens) if token in endings)
    return sorted({*spelt, *(roles[role] for role in _ENDING_ROLES if role in roles)})


def suppressed_token_ids(file: GgufFile) -> list[int]:
    """Tokens that are never sampled. As in llama.cpp, ids past the vocabulary are dropped."""
    key, count = f"{_KEY}suppress_tokens", len(_tokens(file))
    return [i for i in file.array(key, int) if 0 <= i < count] if file.metadata.get(key) else []


def read_pipeline(file: GgufFile) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The pipeline, and the spellings of its named tokens, such as `fim_pre_token`."""
    tokens, types, roles = _tokens(file), _types(file), _roles(file)
    vocabulary = {token: i for i, token in enumerate(tokens)}
    kind = file.get(f"{_KEY}model", str)
    if kind == "gpt2":
        pipeline, adds_bos = _byte_level(file, vocabulary)
    else:
        pipeline, adds_bos = _sentencepiece(file, vocabulary, scored=kind == "llama"), True

    ends = set(end_token_ids(file))
    added = _added(file) | {i: tokens[i] for i in ends}
    # Phi-3's markers take the spaces after them. The format cannot say so, and its name is used.
    is_phi3 = re.search("phi-?3", file.get("general.name", str, ""), re.IGNORECASE) is not None
    pipeline.add_tokens(
        [
            AddedToken(
                token,
                special=types[i] != _USER_DEFINED or i in ends,
                normalized=False,
                rstrip=is_phi3 and token not in _PHI3_UNSTRIPPED,
            )
            for i, token in added.items()
        ]
    )

    # Early Gemma 4 files deny the BOS that the model needs.
    adds_bos = file.get(f"{_KEY}add_bos_token", bool, adds_bos) or kind == "gemma4"
    before = ["bos"] if adds_bos and "bos" in roles else []
    after = ["eos"] if file.get(f"{_KEY}add_eos_token", bool, False) and "eos" in roles else []
    pipeline.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(role, roles[role]) for role in before + after],
    )
    named = {_IMAGE_TOKENS[token]: token for token in added.values() if token in _IMAGE_TOKENS}
    return pipeline, named | {f"{role}_token": tokens[i] for role, i in roles.items()}


def _tokens(file: GgufFile) -> list[str]:
    return file.array(f"{_KEY}tokens", str)


def _types(file: GgufFile) -> list[int]:
    count = len(_tokens(file))
    if f"{_KEY}token_type" not in file.metadata:
        return [_NORMAL] * count
    return file.array(f"{_KEY}token_type", int, count)


def _added(file: GgufFile) -> dict[int, str]:
    """The tokens that are matched whole, before the text around them is cut."""
    kinds = {_UNKNOWN, _CONTROL, _USER_DEFINED}
    tokens = _tokens(file)
    return {i: tokens[i] for i, kind in enumerate(_types(file)) if kind in kinds and tokens[i]}


def _roles(file: GgufFile) -> dict[str, int]:
    roles = dict(_SENTENCEPIECE_ROLES) if file.get(f"{_KEY}model", str) == "llama" else {}
    for role, key in _ROLES:
        if (found := file.find(f"{_KEY}{key}_token_id", int)) is not None:
            roles[role] = found
    count = len(_tokens(file))
    if not 0 <= roles.get("eos", 0) < count:
        raise file.invalid(f"its end token {roles['eos']} is not among its {count} tokens")
    # Converters write -1, signed or not, for a token that the model lacks.
    return {role: i for role, i in roles.items() if 0 <= i < count}


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    rules = SPLITTERS[file.get(f"{_KEY}pre", str)]
    merges = list(_listed_merges(file, vocabulary))
    return byte_level_pipeline(vocabulary, merges, rules), rules.adds_bos


def byte_level_pipeline(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], rules: Splitter
) -> tokenizers.Tokenizer:
    pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rules.whole_words))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _sentencepiece(
    file: GgufFile, vocabulary: dict[str, int], scored: bool
) -> tokenizers.Tokenizer:
    merges = (
        _merges_by_score(file, vocabulary) if scored else list(_listed_merges(file, vocabulary))
    )
    pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    reading: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    writing = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if not scored:
        pipeline.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    elif file.get(f"{_KEY}add_space_prefix", bool, True):
        reading.append(normalizers.Prepend("▁"))
        writing.append(decoders.Strip(content=" ", left=1))
    pipeline.normalizer = normalizers.Sequence(reading)
    pipeline.decoder = decoders.Sequence(writing)
    return pipeline


def _listed_merges(file: GgufFile, vocabulary: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    for merge in file.array(f"{_KEY}merges", str):
        left, _, right = merge[1:].partition(" ")
        left = merge[:1] + left
        if left in vocabulary and right in vocabulary and left + right in vocabulary:
            yield left, right


def _merges_by_score(file: GgufFile, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best-scored piece, and the leftmost of equals.

    Ranking a longer left side first gives that order in runs of spaces, where scores tie.
    """
    scores = file.array(f"{_KEY}scores", float, len(_tokens(file)))
    ranked = sorted(
        (-scores[i], -cut, token[:cut], token[cut:])
        for token, i in vocabulary.items()
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    )
    return [(left, right) for _, _, left, right in ranked]
