"""Tells a value from text where strings have no quotes, by what the schema allows."""

import json

from instep_router.outputs.parameters import Branch

WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}


def means_value(text: str, value: str, branches: list[Branch]) -> bool:
    """Whether `text`, which can be a string or the JSON `value`, was meant as the latter."""
    try:
        parsed = json.loads(value if text in (*WORDS["boolean"], *WORDS["null"]) else text)
    except ValueError:
        return False
    if any(text in (branch.choices or ()) for branch in branches):
        return False
    # A template would not spell a number as 1.10, so that is text.
    if type(parsed) in (int, float) and str(parsed) != text and any(b.any_text for b in branches):
        return False
    return any(branch.admits(parsed) for branch in branches)
