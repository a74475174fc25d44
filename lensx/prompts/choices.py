"""Few-shot prompts for tasks with fixed options."""

import itertools
import random
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lensx.errors import LensxError
from lensx.prompts.files import File, Paths, find_files
from lensx.prompts.tables import Row, as_text, cell, read_rows


@dataclass(frozen=True)
class Task:
    template: str
    options: Sequence[str]
    labels: Mapping[str, str] = field(default_factory=dict)  # in lower case, to options
    label_columns: Sequence[str] = ("label", "answer")
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # other names of a template's fields
    headerless: Sequence[str] = ()

    @property
    def fields(self) -> list[str]:
        return template_fields(self.template)


def _two_sentences(instruction: str, first: str, second: str) -> str:
    return f"{instruction}\n{first}: {{sentence1}}\n{second}: {{sentence2}}\nAnswer:"


TASKS = {
    "mmlu": Task(
        "Question: {question}\n(A) {A}\n(B) {B}\n(C) {C}\n(D) {D}\nAnswer:",
        list("ABCD"),
        dict(zip("0123", "ABCD")),
        ("answer", "label"),
        headerless=("question", *"ABCD", "answer"),
    ),
    "sst": Task(
        "Review : {sentence}\nSentiment :",
        ["positive", "negative"],
        {"1": "positive", "0": "negative"},
        columns={"sentence": ("text", "review")},
    ),
    "mrpc": Task(
        _two_sentences("Do these two sentences mean the same? Answer Yes or No.", "Sentence 1", "Sentence 2"),
        ["Yes", "No"],
        {"1": "Yes", "0": "No"},
        ("label", "quality"),
        {"sentence1": ("#1 string", "text1"), "sentence2": ("#2 string", "text2")},
    ),
    "entailment": Task(
        _two_sentences("Does the hypothesis follow from the premise? Answer Yes or No.", "Premise", "Hypothesis"),
        ["Yes", "No"],
        # Numbers are left out: 0 means entailment in GLUE's tables, and its absence in others.
        {"entailment": "Yes", "not_entailment": "No", "neutral": "No", "contradiction": "No"},
        ("gold_label", "label"),
        {"sentence1": ("premise", "text1"), "sentence2": ("hypothesis", "text2")},
    ),
}


def template_fields(template: str) -> list[str]:
    try:
        return [name for _, name, _, _ in string.Formatter().parse(template) if name is not None]
    except ValueError as error:
        raise LensxError(f"The template {template!r} is broken: {error}. Write a plain brace twice.") from error


def fill(template: str, row: Row, file: File, line: int, aliases: Mapping[str, Sequence[str]] | None = None) -> str:
    """Each {column} becomes the row's text. Unlike str.format, a field is only ever a column's name."""
    text = ""
    for literal, name, _, _ in string.Formatter().parse(template):
        value = "" if name is None else cell(row, name, *(aliases or {}).get(name, ()))
        if value is None:
            raise file.error(line, f"it has no {name!r} (it has: {', '.join(map(str, row))}).")
        text += literal + as_text(value).strip()
    return text


def choices(
    files: Paths,
    task: str | None = None,
    *,
    template: str | None = None,
    options: Sequence[str] = (),
    label_column: str | None = None,
    labels: Mapping[str, str] | None = None,
    shots: int = 4,
    seed: int = 0,
) -> Iterator[dict[str, Any]]:
    """A prompt per row, after the same `shots` solved rows of its file. Those never appear as questions.

    `task` is one of TASKS. Or give a `template` with {column} fields, and its `options`. `labels` maps the
    file's labels to options, where they are not the options themselves.
    """
    if (task is None) == (template is None) or (template and len(options) < 2) or (task and task not in TASKS):
        raise LensxError(f"Give --task ({', '.join(TASKS)}), or else --template and --options.")
    spec = TASKS[task] if task else Task(str(template), options)
    if not spec.fields:
        raise LensxError("The template names no column. Write one as {column}.")
    meanings = {option.casefold(): option for option in spec.options} | dict(spec.labels)
    meanings |= {label.casefold(): option for label, option in (labels or {}).items()}
    if stray := set(meanings.values()) - set(spec.options):
        raise LensxError(f"--labels names {stray.pop()!r}, which is not one of: {', '.join(spec.options)}.")
    columns = [label_column] if label_column else spec.label_columns
    for file in find_files(files):
        examples = _shots(_questions(file, spec, columns, meanings), spec.options, shots, random.Random(seed))
        solved = "".join(f"{question} {answer}\n" for question, answer in examples.items())
        asked = ((q, answer) for q, answer in _questions(file, spec, columns, meanings) if q not in examples)
        if (first := next(asked, None)) is None:
            raise LensxError(f"{file.name} has no question left after {shots} shots. Use fewer --shots.")
        for question, answer in itertools.chain([first], asked):
            yield {"text": solved + question, "answer": answer, "options": list(spec.options), "task": file.stem}


def _questions(
    file: File, task: Task, columns: Sequence[str], meanings: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    main = [name.casefold() for name in (task.fields[0], *task.columns.get(task.fields[0], ()))]
    for line, row in read_rows(file, main, task.headerless):
        if isinstance(listed := cell(row, "choices"), list):  # MMLU as the hub has it
            row = {**row, **dict(zip("ABCD", listed))}
        question, label = fill(task.template, row, file, line, task.columns), cell(row, *columns)
        if label is None:
            raise file.error(line, f"it has no {columns[0]!r}. Name the label's column with --label-column.")
        if (answer := meanings.get(as_text(label).strip().casefold().removesuffix(".0"))) is None:
            example = f"--labels {label}={task.options[0]}"
            raise file.error(line, f"the label {label!r} is none of the options. Say what it means, as in {example}")
        yield question, answer


def _shots(
    questions: Iterator[tuple[str, str]], options: Sequence[str], count: int, rng: random.Random
) -> dict[str, str]:
    """A uniform sample that takes the options in turn, as lopsided shots would bias the model."""
    kept: dict[str, list[tuple[float, str]]] = {option: [] for option in options}
    for question, answer in questions:
        if all(question != other for _, other in kept[answer]):
            kept[answer] = sorted([*kept[answer], (rng.random(), question)])[:count]
    ranked = sorted((turn, draw, q, answer) for answer in kept for turn, (draw, q) in enumerate(kept[answer]))
    chosen = [(question, answer) for _, _, question, answer in ranked[:count]]
    return dict(rng.sample(chosen, len(chosen)))
