"""Times the commands that only read text, and their Python functions, on made-up files.

python benchmarks/builders.py 100 100000
"""

import csv
import json
import os
import sys
import tempfile
import time

from commands import measured

import lensx
from lensx.bench.shapes import random_texts
from lensx.prompts.writing import write_records

TEMPLATES = ["{title} was directed by", "The director of {title} is", "{title}, a film by"]


def write_inputs(count):
    paragraphs, names = random_texts(min(count, 2000), 100), random_texts(min(count, 2000), 3, seed=1)
    rows = [
        (paragraphs[i % len(paragraphs)], f"{names[i % len(names)]} {i}", names[-i % len(names)]) for i in range(count)
    ]
    write_records(({"text": paragraph} for paragraph, _, _ in rows), "corpus.jsonl")
    write_records(({"prompt": f"{title} is by", "answer": name} for _, title, name in rows), "ready.jsonl")
    with open("cases.json", "w") as file:
        json.dump([{"single_hops": [{"cloze": title, "answer": name}]} for _, title, name in rows], file)
    with open("table.csv", "w", newline="") as file:
        lines = [[title, name, title, i % 2] for i, (_, title, name) in enumerate(rows)]
        csv.writer(file).writerows([["title", "answer", "sentence", "label"], *lines])


def built(builder, *arguments):
    return lambda: write_records(builder(*arguments), "out.jsonl")


JOBS = [
    (["prompts", "prefixes", "corpus.jsonl"], built(lensx.prefixes, "corpus.jsonl")),
    (["prompts", "facts", "cases.json"], built(lensx.facts, "cases.json")),
    (["prompts", "choices", "table.csv", "--task=sst"], built(lensx.choices, "table.csv", "sst")),
    (
        ["prompts", "templates", "table.csv", *(f"--template={text}" for text in TEMPLATES)],
        built(lensx.templates, "table.csv", TEMPLATES),
    ),
    (["prompts", "templates", "ready.jsonl"], built(lensx.templates, "ready.jsonl")),
    (
        ["frequencies", "--corpus=corpus.jsonl", "--model=gpt2"],
        lambda count=lensx.frequencies: count("gpt2", "corpus.jsonl", "out.jsonl"),
    ),
]

with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    for count in map(int, sys.argv[1:]):
        write_inputs(count)
        for command, function in JOBS:
            seconds, megabytes = measured(*command, "--out=out.jsonl")
            began = time.perf_counter()
            function()
            python = time.perf_counter() - began
            name = " ".join(command[:3])
            print(f"{count:>9,}  {name:<48} command {seconds:5.2f} s, {megabytes:4.0f} MB; Python {python:5.2f} s")
