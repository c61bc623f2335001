"""Fill-in-the-middle: prompts from the code around a cursor, and where a suggestion ends."""
