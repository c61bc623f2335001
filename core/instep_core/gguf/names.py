"""What the names of GGUF files tell: which belong together, and which quantisation they hold."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

from instep_core.errors import ConfigError

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_TAG = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?F16|FP16|F32|MXFP4)(?:_[a-z0-9]{1,3})*(?![a-z0-9])",
    re.IGNORECASE,
)
# Published beside a model, but not models.
_COMPANION = re.compile(r"mmproj|^mtp-|^imatrix|[._-]imatrix\.gguf$", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    # macOS leaves a "._" file beside each one that it copies to a foreign disk.
    return name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith(".")


def members(name: str) -> list[str]:
    """Every file of the split set that `name` is in, or `name` alone."""
    split = _SPLIT.fullmatch(name)
    if split is None or not 1 <= int(split[2]) <= int(split[3]):
        return [name]
    return [f"{split[1]}-{i:05}-of-{split[3]}{split[4]}" for i in range(1, int(split[3]) + 1)]


def candidates(names: Iterable[str], *, projector: bool) -> list[str]:
    """The first file of each model, or of each projector."""

    def wanted(name: str) -> bool:
        return "mmproj" in name.lower() if projector else not _COMPANION.search(name)

    return sorted({members(n)[0] for n in names if is_gguf(n) and wanted(PurePosixPath(n).name)})


def tag_of(name: str) -> str:
    tags = _TAG.findall(name)
    return tags[-1].upper() if tags else name


def matching(choices: Iterable[str], tag: str) -> list[str]:
    """A tag is a quantisation, in either case, or the name of a file."""
    return [name for name in choices if tag.upper() == tag_of(name) or tag in members(name)]


def not_one_choice(repo: str, problem: str, choices: list[str]) -> ConfigError:
    if not choices:
        return ConfigError(f"The repository {repo!r} {problem}. Check its name.")
    counts = Counter(map(tag_of, choices))
    tags = [tag_of(name) if counts[tag_of(name)] == 1 else name for name in choices]
    return ConfigError(
        f"The repository {repo!r} {problem}. Choose among {', '.join(tags)}, "
        f"as in '{repo}:{tags[0]}'."
    )
