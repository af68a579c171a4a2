"""Openings and requests that send a teacher's own texts in many directions."""

from random import Random

_TOPICS = (
    "the Roman Empire,volcanoes,jazz,the immune system,chess,railways,coral reefs,inflation,the French Revolution,"
    "black holes,bread,the Silk Road,machine learning,beekeeping,Shakespeare,glaciers,football,the printing press,"
    "vaccines,ancient Egypt,prime numbers,democracy,photography,whales,the Cold War,architecture,coffee,earthquakes,"
    "Buddhism,electricity,the Amazon rainforest,banking,opera,genetics,sailing,medieval Japan,databases,sleep,"
    "the Olympic Games,farming,cinema,the Moon,criminal law,bridges,linguistics,dinosaurs,the Vikings,painting,"
    "climate,aviation,philosophy of mind,India,cryptography,birds,the Second World War,gardening,newspapers,"
    "thermodynamics,rivers,video games,education,Mexico,antibiotics,poetry,deserts,trade unions,statistics,"
    "West Africa,mountaineering,the internet,wine,astronomy,elections,rock music,Australia,nutrition,submarines"
)
_PEOPLE = (
    "a lighthouse keeper,two sisters,a retired detective,a young doctor,a ship's cook,an old farmer,a student,"
    "a travelling musician,a soldier,a clockmaker,an astronaut,a widow,a thief,a schoolteacher,a king,a reporter"
)
_TASKS = (
    "parse a CSV file,sort a list of records,manage a bank account,walk a folder,cache results,count words,"
    "search a graph,schedule jobs,multiply matrices,keep a to-do list,validate a form,play tic-tac-toe"
)
_OPENINGS = (
    "{Topic}\n\n",
    "{Topic}\n\nFrom the encyclopedia\n\n",
    "The history of {topic}",
    "A history of {topic}\n\nIn {year},",
    "Chapter {number}: {Topic}\n\n",
    "An introduction to {topic}\n\n",
    "{number} things to know about {topic}\n\n1.",
    "Abstract\n\nThis paper examines {topic}",
    "Question: What should I know about {topic}?\nAnswer:",
    "An interview about {topic}\n\nQ:",
    "A new report on {topic} was published on",
    "I have been interested in {topic} since",
    "Chapter {number}\n\nIn the winter of {year}, {person}",
    "There was once {person} who",
    '"I never told you about {topic}," said',
    "Dear friend,\n\nLast week I met {person}",
    "In {year},",
    '"""Tools to {task}."""\n\nimport',
    "How to {task} in {language}\n\n",
)
_REQUESTS = (
    "Write a long, detailed article about {topic}.",
    "Explain {topic} to a beginner, with examples.",
    "What are the most important names and dates in the history of {topic}?",
    "Compare {topic} and {other}.",
    "I have an exam on {topic} tomorrow. Can you make me a study guide?",
    "Give me {number} facts about {topic}, and explain each.",
    "Write a long story about {person}, set in {year}.",
    "Write a dialogue in which {person} argues about {topic}.",
    "Write a letter from {person} about {topic}.",
    "Write a program in {language} to {task}, and explain how it works.",
    "Make up a word problem about {topic} and solve it step by step.",
)
_FOLLOW_UPS = (
    "Go on, in more detail.",
    "Can you give an example?",
    "Summarise what you have said so far.",
    "What was the first thing you mentioned? Tell me more about it.",
    "Why is that?",
    "Rewrite that for a child.",
    "List the names and numbers that came up.",
    "How does this relate to {other}?",
    "Write three questions about this, with their answers.",
    "What would a critic say?",
    "Thanks. Now tell me about {other}.",
    "What happened next?",
)


def opening(rng: Random) -> str:
    return _fill(rng.choice(_OPENINGS), rng)


def requests(rng: Random) -> list[str]:
    """A user's turns: enough that even a curt teacher fills a long text."""
    turns = [rng.choice(_REQUESTS), *rng.sample(_FOLLOW_UPS, 8), *rng.sample(_REQUESTS, 8)]
    return [_fill(turn, rng) for turn in turns]


def _fill(wording: str, rng: Random) -> str:
    topic, other = rng.sample(_TOPICS.split(","), 2)
    return wording.format(
        topic=topic,
        Topic=topic[0].upper() + topic[1:],
        other=other,
        person=rng.choice(_PEOPLE.split(",")),
        task=rng.choice(_TASKS.split(",")),
        language=rng.choice(["Python", "Python", "JavaScript", "C", "Java"]),
        year=rng.randint(1500, 2020),
        number=rng.randint(3, 20),
    )
