"""The settings of a small model of each architecture."""

from instep_workers.check.models.families import deepseek, dense, gemma, hybrid, qwen
from instep_workers.check.models.families.shapes import Settings as Settings

FAMILIES: dict[str, Settings] = {
    **dense.FAMILIES,
    **deepseek.FAMILIES,
    **gemma.FAMILIES,
    **hybrid.FAMILIES,
    **qwen.FAMILIES,
}
