"""Where a detector meets its model: checking what the model says now, and the baselines that question it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

import lensx
from lensx.console import progress, quiet
from lensx.detector.detector import Detector, load_detector, refuse_other
from lensx.detector.evaluate import check_request, run_study
from lensx.detector.examples import open_stores
from lensx.detector.metrics import probability_of
from lensx.detector.splitting import NATURAL
from lensx.detector.train import require_sizes
from lensx.detector.trial import Trial
from lensx.devices import choose_device
from lensx.errors import LensxError
from lensx.prompts.answers import word_spans
from lensx.prompts.records import Prompts, Record, in_chunks

if TYPE_CHECKING:
    from lensx.engine.model import Model

QUESTION = "Is the statement true? Answer Yes or No.\nStatement: {}\nAnswer:"
CHUNK = 1024  # prompts
SCORED_AT_ONCE = 64  # words


def _model_of(detector: Detector, model: Any, **loading: Any) -> "Model":
    """The one that is given, or else the one that the detector names. Its weights are not loaded yet."""
    from lensx.engine.model import as_model

    owner = detector.request["owner"]
    if model is None and owner["weights"]:
        raise LensxError("The detector's stores are of a model in memory. From Python, pass it as model=.")
    if model is None:
        model, loading = owner["model"], loading | {"revision": owner["revision"]}
    model = as_model(model, **loading)
    refuse_other(owner, owner | model.identity, "The detector", "the one to run")
    return model


def check(
    detector: Any,
    prompts: Any,
    *,
    generate: int = 12,
    model: Any = None,
    lens: Any = None,
    text_column: str | None = None,
    limit: int | None = None,
    truncate: bool = False,
    **loading: Any,
) -> pd.DataFrame:
    """Generates greedily, and gives a line per word, with the `probability` that it is factual.

    `prompts` is one text, a list of texts or records, or a `pathlib.Path`. `model` and `lens` are the detector's
    own by default. A prompt after which the model says no word has one line, with no `word`.
    """
    from lensx.engine.speaking import Speaker

    if generate < 1:
        raise LensxError("--generate must be at least 1.")
    detector = load_detector(detector)
    records = Prompts([prompts] if isinstance(prompts, str) else prompts, text_column, limit)
    owner, model = detector.request["owner"], _model_of(detector, model, **loading)
    lens = lensx.load_lens((owner["lens_source"] or "logit") if lens is None else lens, model)
    found = dict(zip(("lens", "lens_source", "lens_hash"), lens.identity.values()))
    refuse_other(owner, owner | found, "The detector", "the one to read with")
    speaker = Speaker(model, generate, chat=owner["chat"], truncate=truncate)
    total = 0
    for chunk in _chunks(records):  # a bad record is refused before any time is spent
        speaker.encoder.check(chunk)
        total += len(chunk)
    if not total:
        raise LensxError("There are no prompts to check.")

    scorer, lines, done = detector.scorer.to(model.device), [], 0
    with progress(total, "prompts") as show:
        for chunk in _chunks(records):
            for speech in speaker.speak(chunk, lens, detector.request["k"], "mlp" in scorer.arrays):
                chances = iter(_probabilities(detector, speech.states))
                for member, said in zip(speech.members.tolist(), speech.said):
                    lines += _lines(done + member, chunk[member], said, chances)
            show(done := done + len(chunk))
    return pd.DataFrame(sorted(lines, key=lambda line: line["prompt"])).astype({"start": "Int64"})


def _chunks(records: Prompts) -> Iterator[list[Record]]:
    """Without answers and options, which could change how a prompt's end is tokenised."""
    bare = (r._replace(fields={k: v for k, v in r.fields.items() if k in ("text", "id")}) for r in records)
    return in_chunks(bare, CHUNK, lambda record: len(record.text))


@torch.no_grad()
def _probabilities(detector: Detector, states: dict[str, torch.Tensor]) -> list[float]:
    if not states:
        return []
    scorer = detector.scorer
    blocks = zip(*(states[name].split(SCORED_AT_ONCE) for name in scorer.arrays))
    scores = torch.cat([scorer(scorer.inputs(dict(zip(scorer.arrays, block)))) for block in blocks])
    return probability_of(scores.cpu().numpy(), detector.calibration[NATURAL]).tolist()


def _lines(number: int, record: Record, said: str, chances: Iterator[float]) -> list[dict[str, Any]]:
    words = [{"word": said[a:b], "start": a, "probability": next(chances)} for a, b in word_spans(said)]
    shared = {"prompt": number, **record.fields, "generated": said}
    return [shared | word for word in words or [{"word": None, "start": None, "probability": np.nan}]]


class _Witness:
    """The baselines' questions to the model."""

    def __init__(self, detector: Detector, generate: int, model: Any, loading: dict[str, Any]) -> None:
        self.chat, self.generate = detector.request["owner"]["chat"], generate
        try:
            self.model = _model_of(detector, model, **loading)
        except LensxError as error:
            raise LensxError(f"The baselines run the model; --no-baselines does without. {error}") from error

    def asked(self, rows: pd.DataFrame) -> np.ndarray:
        from lensx.engine.judge import ask
        from lensx.engine.tokens import joined

        statements = map(joined, rows["text"], rows["said"])
        questions = [{"text": QUESTION.format(" ".join(s.split())), "options": ["Yes", "No"]} for s in statements]
        yes, no = ask(self.model, questions, self.chat).T
        return yes - no

    def sampled(self, rows: pd.DataFrame, copies: int, seed: int) -> np.ndarray:
        from lensx.engine.speaking import Speaker

        speaker = Speaker(self.model, self.generate, chat=self.chat, truncate=True)
        said: list[np.ndarray] = []
        with progress(len(rows), "prompts") as show:
            for chunk in in_chunks(Prompts(rows[["text", "answer"]]), CHUNK // 4, lambda record: len(record.text)):
                said += list(speaker.sample(chunk, copies, seed + len(said)))
                show(len(said))
        return np.array(said)

    @contextlib.contextmanager
    def residuals(self, rows: pd.DataFrame) -> Iterator[xr.Dataset]:
        options = {"lens": "logit", "top_k": 1, "save": "residual", "chat": self.chat, "truncate": True}
        with tempfile.TemporaryDirectory() as out, quiet():
            yield lensx.extract(self.model, rows[["text", "answer"]], out, **options)


def evaluate_detector(
    detector: Any,
    stores: Any = None,
    *,
    study: str = "methods",
    beside: Sequence[Any] = (),
    baselines: bool = True,
    hold_out: str | Sequence[str] = (),
    rows: int | None = None,
    epochs: int | None = None,
    model: Any = None,
    device: Any = None,
    **loading: Any,
) -> pd.DataFrame:
    """Measures a detector on the stores' facts that it has not met, `beside` other detectors and the baselines.

    The studies that train anew take `hold_out`, and can be shortened with `rows` and `epochs`.
    """
    check_request(study, hold_out=hold_out, rows=rows, epochs=epochs)
    require_sizes(rows=rows, epochs=epochs)
    beside = [beside] if isinstance(beside, str | os.PathLike | Detector) else beside
    detectors, datasets = [load_detector(one) for one in (detector, *beside)], open_stores(stores)
    trial, witness = Trial(detectors, datasets, choose_device(device)), None
    if baselines and study in ("methods", "relations"):
        loading |= {} if hasattr(model, "identity") else {"device": device}
        witness = _Witness(detectors[0], datasets[0].attrs["generate"], model, loading)
    return run_study(
        study, trial, detectors, witness, [hold_out] if isinstance(hold_out, str) else hold_out, rows, epochs
    )
