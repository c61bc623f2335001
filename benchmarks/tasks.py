"""Real requests, since how well a drafter does depends on what is asked.

Keep them out of any file that a drafter is trained on.
"""

import colorsys
import fnmatch
import inspect
import statistics

_EDITS = (
    (colorsys.rgb_to_hsv, "Rename maxc to largest and minc to smallest"),
    (fnmatch.filter, "Rename pat to pattern and result to matches"),
    (colorsys.hsv_to_rgb, "Rename i to sector and f to fraction"),
    (statistics.median, "Add type annotations"),
)

REWRITES = tuple(
    f"{edit} in this function, and change nothing else. Reply with the whole function.\n\n"
    f"```python\n{inspect.getsource(function)}```"
    for function, edit in _EDITS
)

CHATS = (
    "Why does bread go stale faster in the fridge than on the counter?",
    "I start night shifts at a warehouse next month. How can I get my body ready?",
    "Compose a toast for my sister, who has just passed her pilot's exam.",
    "What does a lighthouse keeper actually do all day?",
    "Our book club keeps drifting into gossip. How could we keep the talk on the book?",
    "In Python, how can I find the files in a folder that are older than a week?",
    "Compare renting a flat with living on a canal boat.",
    "Invent a legend that explains why owls hunt at night.",
)

CROWD = tuple(
    f"{question} {subject}?"
    for question in (
        "What should a newcomer know about",
        "Why do people enjoy",
        "What equipment is needed for",
        "How would you introduce a class of teenagers to",
    )
    for subject in ("pottery", "birdwatching", "sailing", "bookbinding")
)

# Short answers with little to copy or predict. Given longer, a small model repeats itself.
SURPRISES = (
    "Say forty unrelated nouns, with only spaces between them.",
    "Make up names for alien spices. No numbers, no descriptions, and no two alike.",
    "Kerro lyhyesti, millainen on suomalainen juhannus.",
    "Continue this nonsense: Florp the quindle, sazzing brume,",
    "Eleza kwa ufupi jinsi ya kupika ugali.",
    "Give rare English words, one for each letter, from z back to a.",
    "Mesélj röviden a Balaton élővilágáról.",
    "Continue this list of surnames: Okonkwo, Lindqvist, Tanaka, Przybylski,",
)
