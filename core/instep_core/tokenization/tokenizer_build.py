"""Has transformers build a folder's tokenizer. Run as a program, it does so without torch."""

import json
import sys
from pathlib import Path
from typing import Any

RESULT = "result"


def build(folder: Path) -> None:
    """Writes to `folder / RESULT` a line of JSON, and then the `tokenizers` pipeline.

    The line holds either `named_tokens` and `size`, or an `error`.
    """
    try:
        header, pipeline = _load(folder)
        result = f"{json.dumps(header)}\n{pipeline}"
    except Exception as error:  # Neither library raises anything narrower.
        result = json.dumps({"error": _explain(error, folder)})
    (folder / RESULT).write_bytes(result.encode())


def _load(folder: Path) -> tuple[dict[str, object], str]:
    from transformers import AutoTokenizer

    # Otherwise Mistral's ids would depend on whether `mistral_common` is installed.
    tokenizer: Any = AutoTokenizer.from_pretrained(
        folder, local_files_only=True, trust_remote_code=False, mistral_format=False
    )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"its class, {type(tokenizer).__name__}, has no `tokenizers` pipeline")
    if tokenizer.split_special_tokens:
        raise ValueError("it sets split_special_tokens, under which no prompt could hold one")
    pipeline = tokenizer.backend_tokenizer
    pipeline.no_truncation()
    pipeline.no_padding()
    names = tokenizer.special_tokens_map.items()
    named = {name: spelling for name, spelling in names if isinstance(spelling, str)}
    # This changes no id, and keeps a user's text from spelling one of them.
    for token in pipeline.get_added_tokens_decoder().values():
        if token.content in named.values() and not token.special:
            token.special = True
            pipeline.add_tokens([token])
    size = max(pipeline.get_vocab().values()) + 1
    return {"named_tokens": named, "size": size}, pipeline.to_str()


def _explain(error: Exception, folder: Path) -> str:
    """transformers' own advice on these two would not help."""
    if "trust_remote_code" in str(error):
        return "its auto_map names code of its own, which is never run"
    if "tiktoken" in str(error).lower() and (folder / "tokenizer.model").exists():
        return "tokenizer.model is not a SentencePiece model, and there is no tokenizer.json"
    return f"{type(error).__name__}: {error}".replace(f"{folder}/", "")


if __name__ == "__main__":
    # transformers then takes torch for absent, which saves seconds and hundreds of megabytes.
    sys.modules["torch"] = None  # type: ignore[assignment]
    build(Path(sys.argv[1]))
