"""Made-up prompts of a known length."""

import random

from instep._bench.client import Messages, question

# So common that, after a space, each is one token in any vocabulary that covers English.
_WORDS = """
air art back bed best big black blue body book boy call car care city class cold country dark day
door end eye face family fast field fire food form free friend game girl good green ground group
hand hard head heart high home hope hour house idea job land last law life light line long love
man map mind money month morning mother music name new news night number old open paper part party
people place plan play point power problem question red rest right river road room run school sea
ship short side small song sound space star state story street study summer sun table team thing
time top town tree voice walk war water way week white wind window woman word work world year young
"""
_VOCABULARY = _WORDS.split()
# It comes first, since a word with no space before it may be two tokens.
_TASK = "Write a long story with these words:"


def synthetic_prompt(words: int) -> Messages:
    """Never the same twice, in this run or the next, so that a prefix cache cannot answer it."""
    return question(" ".join([_TASK, *random.choices(_VOCABULARY, k=words)]))
