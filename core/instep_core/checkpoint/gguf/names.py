"""What the names of GGUF files tell: which belong together, and which quantisation they hold."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

from instep_core.errors import ConfigError

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_TAG = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?F16|FP16|FP?32|(?:MX|NV)FP4)(?:_[a-z0-9]{1,3})*"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
# A head is marked anywhere in its name, or by its folder. Whole models that kept their MTP layer
# often say so too, so that mark counts only at the start.
_HEAD = re.compile(
    r"(?:^|/)(mtp)[-_./]|(?<![a-z0-9])(eagle-?3|dflash|dspark)(?![a-z])", re.IGNORECASE
)
_MTP = re.compile(r"(?<![a-z0-9])mtp(?![a-z0-9])", re.IGNORECASE)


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
    return _in_role(names, "projector" if projector else "model")


def drafters(names: Iterable[str]) -> list[str]:
    """The first file of each drafting head of a kind that is served."""
    return _in_role(names, "mtp", "eagle3")


def heads(names: Iterable[str]) -> list[str]:
    """The first file of each drafting head of any kind."""
    return _in_role(names, "mtp", "eagle3", "dflash", "dspark")


def preferred(choices: list[str]) -> list[str]:
    """Narrows files of one quantisation: to MTP among heads, and to plain names among models."""
    mtp = [name for name in choices if _role(name) == "mtp"]
    return mtp or [name for name in choices if not _MTP.search(name)] or choices


def _in_role(names: Iterable[str], *roles: str) -> list[str]:
    return sorted({members(name)[0] for name in names if is_gguf(name) and _role(name) in roles})


def _role(name: str) -> str:
    base = PurePosixPath(name).name.lower()
    if "mmproj" in base:
        return "projector"
    # With a quantisation in its name, it is a model that was made with an importance matrix.
    if base.startswith("imatrix") or (base.endswith("imatrix.gguf") and not _TAG.search(base)):
        return "imatrix"
    head = _HEAD.search(name)
    return (head[1] or head[2]).lower().replace("-", "") if head else "model"


def tag_of(name: str) -> str:
    tags = _TAG.findall(name)
    return tags[-1].upper() if tags else name


def matching(choices: Iterable[str], tag: str) -> list[str]:
    """Those of the quantisation `tag`, which may be in either case."""
    return preferred([name for name in choices if tag.upper() == tag_of(name)])


def named(names: Iterable[str], name: str) -> list[str]:
    """The first file of each set that has a member `name`, with or without its folder."""
    files = list(filter(is_gguf, names))
    found = [name] if name in files else [f for f in files if PurePosixPath(f).name == name]
    return sorted({members(file)[0] for file in found})


def not_one_choice(repo: str, problem: str, choices: list[str]) -> ConfigError:
    if not choices:
        return ConfigError(f"The repository {repo!r} {problem}. Check its name.")
    counts = Counter(map(tag_of, choices))
    tags = [tag_of(name) if counts[tag_of(name)] == 1 else name for name in choices]
    return ConfigError(
        f"The repository {repo!r} {problem}. Choose among {', '.join(tags)}, "
        f"as in '{repo}:{tags[0]}'."
    )
