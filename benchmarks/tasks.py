"""Small made-up tasks for fine-tuning, each with test rows whose names and wordings are not in training.

python -m benchmarks.tasks FOLDER writes TASK.jsonl and TASK-test.jsonl for each.
"""

import calendar
import json
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

Row = dict[str, str]
Pick = Callable[[Sequence[str]], str]
"""Draws from the part of a list that belongs to training, or to the test."""


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


FIRST_NAMES = _words(
    "Maria, James, Aiko, Omar, Elena, Peter, Zainab, Lucas, Nora, Ravi, Ingrid, Kofi, Sofia, Henry, Mei, "
    "Tariq, Olga, Diego, Amara, Felix, Priya, Jonas, Leila, Marco, Hana, Victor, Chloe, Samir, Greta, Tomas, "
    "Yusuf, Alice, Kenji, Rosa, Anders, Fatima, Oscar, Nadia, Emeka, Clara"
)
SURNAMES = _words(
    "Lopez, Carter, Tanaka, Haddad, Petrova, Novak, Bello, Silva, Walsh, Patel, Larsen, Mensah, Rossi, "
    "Brown, Chen, Aziz, Ivanova, Ramos, Okafor, Weber, Nair, Berg, Karimi, Conti, Sato, Dubois, Martin, "
    "Khan, Lind, Horvath, Demir, Moore, Mori, Vega, Holm, Rahman, Nilsen, Popescu, Eze, Fischer"
)
CITIES = _words(
    "Madrid, Leeds, Osaka, Cairo, Prague, Lagos, Porto, Dublin, Pune, Oslo, Accra, Milan, Boston, Lima, "
    "Riga, Lyon, Perth, Quito, Zurich, Denver, Cape Town, Hanoi, Krakow, San Diego"
)
JOBS = _words(
    "nurse, teacher, baker, pilot, plumber, lawyer, dentist, farmer, bus driver, painter, chemist, "
    "web designer, tailor, librarian, waiter, vet"
)
PEOPLE = (
    "{name}, {age}, is a {job} in {city}.",
    "A {job} from {city}, {name} has just turned {age}.",
    "Meet {name}, a {age}-year-old {job} living in {city}.",
    "At {age}, {name} works in {city} as a {job}.",
    "In {city} we spoke to {name} ({age}), a {job}.",
    "{name} left {other} for {city}, and is now a {job}, aged {age}.",
)
COMPLAINTS = {
    "billing": _words(
        "I was charged twice for the {}, Why did the {} cost more than listed?, "
        "Send me an invoice for the {}, I paid too much for the {}, My card was declined for the {}, "
        "The bill for the {} is wrong, You took money for a {} twice, "
        "The price of the {} on my receipt is off"
    ),
    "shipping": _words(
        "My {} has not arrived, Where is the parcel with my {}?, When will the {} be delivered?, "
        "The courier lost my {}, The {} went to the wrong address, I am still waiting for my {}, "
        "Has my {} been sent yet?, Tracking shows my {} stuck at the depot"
    ),
    "repair": _words(
        "My {} stopped working, The {} makes a strange noise, Can you fix my {}?, The {} will not switch on, "
        "A part fell off the {}, My {} is broken, The {} keeps overheating, There is a crack in my {}"
    ),
    "sales": _words(
        "Do you have the {} in red?, I want to buy a {}, Which {} do you recommend?, Is the {} in stock?, "
        "Do you sell a larger {}?, I am looking for a new {}, Can I order ten of the {}?, "
        "What is your best {}?"
    ),
}
PRODUCTS = _words("lamp, kettle, printer, phone, fan, camera, toaster, drill, radio, heater, blender, watch")
EVENTS = _words(
    "lunch, yoga, dentist, tennis, haircut, choir, physio, chess, swimming, dinner, pottery, book club"
)
DATES = (
    "{event} on {month} {day} at {hour} {half}",
    "Book {event} for {hour}{half}, {day} {month}",
    "On {day} {month} I have {event} at {hour} {half}",
    "Add {event}: {hour}{half} on {month} {day}",
)
UNRELATED = (
    "What is the capital of France?",
    "Who wrote Hamlet?",
    "Why do leaves change colour in autumn?",
    "Give me one tip for learning a language.",
    "How do aeroplanes stay in the air?",
    "Say something nice about Mondays.",
    "What is a black hole?",
    "I lost my keys. What should I do?",
    "Tell me about Albert Einstein.",
    "Which animal is the fastest on land?",
)


def extraction(rng: random.Random, pick: Pick) -> Row:
    """A sentence to JSON."""
    name, city, job = f"{pick(FIRST_NAMES)} {pick(SURNAMES)}", pick(CITIES), pick(JOBS)
    person = {"name": name, "age": rng.randint(19, 70), "job": job, "city": city}
    other = rng.choice([each for each in CITIES if each != city])
    return {"prompt": rng.choice(PEOPLE).format(**person, other=other), "completion": json.dumps(person)}


def routing(rng: random.Random, pick: Pick) -> Row:
    """A customer's message to the department that should read it."""
    department = rng.choice(list(COMPLAINTS))
    return {"prompt": pick(COMPLAINTS[department]).format(pick(PRODUCTS)), "completion": department}


def calendar_entry(rng: random.Random, pick: Pick) -> Row:
    """An appointment to a line with the month as a number, on the 24-hour clock."""
    event, month, day = pick(EVENTS), rng.randint(1, 12), rng.randint(1, 28)
    half = rng.choice(["am", "pm"])
    hour = rng.randint(7, 11) if half == "am" else rng.randint(1, 8)
    words = {"event": event, "month": calendar.month_name[month], "day": day, "hour": hour, "half": half}
    entry = f"{month:02}-{day:02} {hour + 12 * (half == 'pm'):02}h {event}"
    return {"prompt": rng.choice(DATES).format(**words), "completion": entry}


def preference(rng: random.Random, pick: Pick) -> Row:
    """A pair that prefers an answer which gets to the point to one which opens with an apology."""
    department = rng.choice(["billing", "shipping", "repair"])
    product = pick(PRODUCTS)
    help_ = rng.choice(
        ["I can help you with your {}.", "Let me look into your {}.", "Tell me more about the {}."]
    )
    apology = rng.choice(["I'm sorry to hear that.", "I'm sorry about that.", "I apologize for the trouble."])
    return {
        "prompt": pick(COMPLAINTS[department]).format(product),
        "rejected": f"{apology} {help_.format(product)}",
        "chosen": help_.format(product),
    }


TASKS = {"extraction": extraction, "routing": routing, "calendar": calendar_entry, "preference": preference}


def make_rows(task: str, count: int, is_test: bool = False) -> list[Row]:
    """Every fourth item of each list is kept for the test. No prompt occurs twice."""
    rng = random.Random(f"{task} {is_test}")

    def pick(items: Sequence[str]) -> str:
        return rng.choice([item for index, item in enumerate(items) if (index % 4 == 3) == is_test])

    rows = (TASKS[task](rng, pick) for _ in range(20 * count))
    return list({row["prompt"]: row for row in rows}.values())[:count]


def write_rows(path: Path, rows: Sequence[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for task in TASKS:
        write_rows(folder / f"{task}.jsonl", make_rows(task, 200))
        write_rows(folder / f"{task}-test.jsonl", make_rows(task, 60, is_test=True))
