"""Everyday prompts for `instep train-drafter`, on none of the subjects in `tasks.py`.

Usage: python -m benchmarks.drafter_prompts > prompts.txt
"""

import random

_COUNT = 6000

_THINGS = (
    "volcanoes, honey bees, glaciers, vaccines, the stock market, solar panels, jazz, coral reefs, "
    "the Roman Empire, black holes, electric cars, inflation, sleep, antibiotics, rainforests, "
    "the printing press, earthquakes, democracy, the immune system, libraries, submarines, tides, "
    "chocolate, coffee, wolves, deserts, satellites, cheese, bridges, the internet, batteries, "
    "opera, castles, recycling, magnets, rainbows, dolphins, taxes, mushrooms, trains, insurance, "
    "photosynthesis, the Olympic Games, encryption, thunderstorms, hospitals, rivers, memory, "
    "wind turbines, comets, the Silk Road, ants, elections, microwave ovens, rice, universities, "
    "dinosaurs, cameras, markets, vitamins, the moon, horses, newspapers, plastics, languages, rust"
)
_ACTIVITIES = (
    "learning Spanish, running a marathon, growing tomatoes, saving for a house, public speaking, "
    "playing the guitar, training a puppy, cooking for a family, moving abroad, meditation, chess, "
    "writing a novel, starting a business, hiking, working from home, swimming, painting a room, "
    "studying for exams, changing careers, photography, camping, cycling to work, knitting, yoga, "
    "buying a used car, planning a wedding, making friends, paying off debt, fixing a leaking tap, "
    "managing a team, eating less sugar, travelling alone, volunteering, fishing, woodworking, "
    "teaching a child to read, preparing for an interview, skiing, keeping a diary, lifting weights"
)
_PEOPLE = (
    "my manager, my grandmother, a new neighbour, my best friend, a colleague, my landlord, "
    "a customer, my teacher, my brother, our team, my daughter, a nurse, a retiring coach"
)
_OCCASIONS = (
    "has just got married, is moving away, has a birthday, won a prize, is recovering from flu, "
    "helped me last week, has started a new job, missed our meeting, has had a baby, is retiring"
)
_JOBS = (
    "an architect, a midwife, a farmer, a data analyst, a firefighter, a translator, a chef, "
    "a judge, a vet, an electrician, a park ranger, a journalist, a museum curator, an accountant"
)
_CHORES = (
    "reverse a string, sort a list of records by date, count the words in a text, read a CSV file, "
    "check whether a number is prime, merge two dictionaries, download a web page, parse JSON, "
    "remove duplicates from a list, retry a failing call, compute a moving average, copy a file, "
    "validate an email address, search a sorted array, format a date, flatten a nested list, "
    "write a log, generate a password, run a shell command, time a function, query a database"
)
_FIELDS = {
    "thing": _THINGS,
    "other": _THINGS,
    "activity": _ACTIVITIES,
    "pastime": _ACTIVITIES,
    "person": _PEOPLE,
    "occasion": _OCCASIONS,
    "job": _JOBS,
    "chore": _CHORES,
    "language": "Python, Python, Python, JavaScript, Java, Go, Bash",
    "form": "a short story, a poem, a fairy tale, a speech, a song, a fable, a dialogue, a myth",
    "note": "an email, a letter, a short message, a speech, a card",
}
_TEMPLATES = (
    "Explain {thing} in simple terms.",
    "Why should anyone care about {thing}?",
    "What are the most common misconceptions about {thing}?",
    "Tell me about the history of {thing}.",
    "How could {thing} affect {other}?",
    "Give me five interesting facts about {thing}.",
    "How would you describe {thing} to {person}?",
    "What is the difference between {thing} and {other}?",
    "Write {form} about {thing}.",
    "Make up {form} in which {job} discovers {thing}.",
    "How do I get started with {activity}?",
    "What are the pros and cons of {activity}?",
    "I keep failing at {activity}. What am I doing wrong?",
    "I want to talk to {person} about {activity}. What should I say?",
    "Make me a plan for {activity} over the next four weeks.",
    "Which is harder, {activity} or {pastime}, and why?",
    "Why is {activity} so popular?",
    "I work as {job} and have little time. How can I fit in {activity}?",
    "Write {note} for {person}, who {occasion}.",
    "Describe a typical week for {job}.",
    "What does {job} need to know about {thing}?",
    "How do I {chore} in {language}?",
    "Write a {language} function to {chore}, and explain it.",
)
_ENDINGS = ("", "", "", "", " Keep it short.", " Give an example.", " Be specific.", " Thanks!")


def main() -> None:
    rng = random.Random(0)
    prompts: dict[str, None] = {}
    while len(prompts) < _COUNT:
        fields = {name: rng.choice(values.split(", ")) for name, values in _FIELDS.items()}
        prompts[rng.choice(_TEMPLATES).format(**fields) + rng.choice(_ENDINGS)] = None
    print(*prompts, sep="\n")


if __name__ == "__main__":
    main()
