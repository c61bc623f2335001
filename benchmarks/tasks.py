"""Real requests, since how well a drafter does depends on what is asked.

Keep them out of any file that a drafter is trained on.
"""

import colorsys
import fnmatch
import inspect
import json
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


def _call(tool: str, path: str, **more: object) -> str:
    arguments = {"repository": "acme/storefront", "branch": "main", "path": path, **more}
    return json.dumps({"name": tool, "arguments": arguments})


# The calls are plain JSON, since the smallest models' templates have no tools.
AGENT_START = (
    (
        "system",
        "You are a coding agent. Reply to each order with one tool call in JSON, and nothing "
        "else. The tools are read_file and run_tests.",
    ),
    ("user", "Read lines 1 to 40 of src/shop/cart.py."),
    ("assistant", _call("read_file", "src/shop/cart.py", first_line=1, last_line=40)),
    ("user", "Run the tests in tests/test_cart.py, for at most 60 seconds."),
    ("assistant", _call("run_tests", "tests/test_cart.py", timeout_seconds=60)),
)
AGENT_ORDERS = (
    "Read lines 10 to 85 of src/shop/checkout.py.",
    "Read lines 200 to 260 of src/billing/invoice.py.",
    "Run the tests in tests/test_invoice.py, for at most 120 seconds.",
    "Read lines 5 to 30 of src/billing/tax_rates.py.",
    "Run the tests in tests/test_checkout.py, for at most 45 seconds.",
    "Read lines 70 to 140 of src/accounts/session.py.",
    "Read lines 1 to 25 of docs/refunds.md.",
    "Run the tests in tests/test_refunds.py, for at most 300 seconds.",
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
