"""Each kind of drafter, with each kind of target that it can serve."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from instep_workers.check.models.heads import add_mtp, add_numbered_mtp, save_assistant, save_eagle3
from instep_workers.check.models.text import save_blurred_copy, save_model, save_target
from instep_workers.check.models.vision import save_vision_target

SavePair = Callable[[Path], tuple[Path, Path | str]]
"""Saves under a folder, and gives the values of the model and of `--draft`."""

# Ordered embeddings need a vocabulary that divides into clusters.
CLUSTERED_VOCAB = 224
MROPE_LAYER = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 3, 3]}
}


def _pair(target: Callable[[Path], Path], draft: str | Callable[[Path, Path], Path]) -> SavePair:
    def save(folder: Path) -> tuple[Path, Path | str]:
        saved = target(folder / "target")
        return saved, draft if isinstance(draft, str) else draft(folder / "draft", saved)

    return save


_TARGETS: dict[str, Callable[[Path], Path]] = {
    "dense": partial(save_target, family="llama"),
    "sliding": partial(save_target, family="mistral"),
    "hybrid": partial(save_target, family="nemotron_h"),
    "vision": save_vision_target,
}

HEAD_PAIRS = {
    "eagle3-dense": _pair(_TARGETS["dense"], partial(save_eagle3, table=True)),
    "eagle3-sliding": _pair(
        _TARGETS["sliding"], partial(save_eagle3, layout="specforge", ids=(0, 1, 0))
    ),
    "eagle3-hybrid": _pair(_TARGETS["hybrid"], partial(save_eagle3, layout="original", ids=None)),
    "eagle3-vision": _pair(save_vision_target, save_eagle3),
    "mtp-hybrid": _pair(lambda folder: add_mtp(save_target(folder, "qwen3_5")), "mtp"),
    "mtp-mrope-vision": _pair(
        lambda folder: add_mtp(save_vision_target(folder, "qwen3_5_moe")), "mtp"
    ),
    "eagle3-mrope-vision": _pair(
        partial(save_vision_target, family="qwen3_vl"), partial(save_eagle3, layer=MROPE_LAYER)
    ),
    "mtp-latent": _pair(lambda folder: add_numbered_mtp(save_target(folder, "deepseek_v3")), "mtp"),
    "assistant-sliding": _pair(
        partial(save_model, family="gemma4", vocab_size=CLUSTERED_VOCAB, tie_word_embeddings=False),
        partial(
            save_assistant,
            use_ordered_embeddings=True,
            num_centroids=16,
            centroid_intermediate_top_k=12,
        ),
    ),
    "assistant-vision": _pair(save_vision_target, save_assistant),
}
# The targets of names that end in "-vision" take the images of the small Gemma 4.
PAIRS = {
    **HEAD_PAIRS,
    **{f"ngram-{kind}": _pair(target, "ngram") for kind, target in _TARGETS.items()},
    **{
        f"model-{kind}": _pair(target, lambda folder, saved: save_blurred_copy(saved, folder))
        for kind, target in _TARGETS.items()
    },
}
