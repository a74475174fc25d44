"""The paper's experiments that train detectors anew: on relations left out, and with parts changed."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lensx.console import log, quiet
from lensx.detector.baselines import Witness, saved_arrays, trained_baselines
from lensx.detector.detector import Detector
from lensx.detector.factoscope import EPOCHS, FEATURES, SUPPORT, fit_factoscope
from lensx.detector.fitting import METHODS, Fitted, adapted, fit
from lensx.detector.splitting import FEWEST, TEST, TRAIN, VALIDATION, balanced_sample, capped, side_of
from lensx.detector.states import InnerStates
from lensx.detector.trial import Records, Trial, named, tested
from lensx.errors import LensxError

ABLATIONS = ("features", "top-k", "support", "layers")
SUPPORT_SIZES = (50, 100, 150, 200, 250)


def _without(rows: pd.DataFrame, relation: str, most: int | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The other relations' rows to fit on; and this one's, of which all but the validation rows are for testing."""
    own = rows[rows["relation"] == relation]
    others = rows[~rows["group"].isin(own["group"]) & (rows["side"] != TEST)]
    return capped(others, most), own.assign(side=own["side"].replace(TRAIN, TEST))


def _relations(rows: pd.DataFrame, wanted: Sequence[str]) -> list[str]:
    def is_enough(others: pd.DataFrame, own: pd.DataFrame) -> bool:
        parts = [side_of(others, TRAIN), side_of(others, VALIDATION), side_of(own, VALIDATION), side_of(own, TEST)]
        return all(min(part["right"].sum(), (~part["right"]).sum()) >= FEWEST for part in parts)

    able = [name for name in sorted(rows["relation"].unique()) if is_enough(*_without(rows, name, None))]
    if not able:
        raise LensxError("Leaving a relation out needs two with enough right and wrong answers. Train on more.")
    if unable := set(wanted) - set(able):
        raise LensxError(f"Cannot leave out {unable.pop()!r}. The relations with enough rows are: {', '.join(able)}.")
    return list(dict.fromkeys(wanted)) or able


def leave_out(
    trial: Trial,
    detectors: dict[str, Detector],
    witness: Witness | None,
    hold_out: Sequence[str],
    rows: int | None,
    epochs: int | None,
) -> Records:
    """Table 3. Each detector's method is fitted on the other relations, and then adapted to this one."""
    relations = _relations(trial.balanced, hold_out)
    arrays = [name for detector in detectors.values() for name in detector.scorer.arrays]
    states = trial.states(trial.balanced, arrays + saved_arrays(trial) * bool(witness))
    methods: list[tuple[str, Any, InnerStates]] = []
    for name, detector in detectors.items():
        options = {key: value for key, value in detector.request["options"].items() if key != "rows"}
        options |= {"epochs": epochs} if epochs and detector.method == "factoscope" else {}
        options |= {"arrays": detector.scorer.arrays} if detector.method == "probe" else {}
        methods.append((name, functools.partial(METHODS[detector.method], **options), states))
    methods += trained_baselines(trial, states, witness) if witness else []

    records = []
    for relation in relations:
        others, own = _without(trial.balanced, relation, rows)
        for name, method, source in methods:
            log.info(f"Fitting {name} without {relation}.")
            with quiet():
                fitted = fit(method, source, others, trial.seed)
            records += named(tested(fitted, source, own), method=name, relation=relation)
            if name in detectors:
                fitted = adapted(fitted, source, capped(own, 0, SUPPORT), SUPPORT)
                records += named(tested(fitted, source, own), method=f"{name}, adapted", relation=relation)
    return records


def _variants(study: str, k: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each one's name, and how it differs from the paper's network."""
    names = tuple(FEATURES)
    if study == "features":
        for count, name in enumerate(names, 1):
            yield "and " * (count > 1) + name, {"features": names[:count]} if count < len(names) else {}
    if study == "top-k":
        yield from ((f"k = {size}", {"k": size}) for size in range(2, k, 2))
        yield f"k = {k}", {}
    if study == "layers":
        yield "ResNets and GRU", {}
        yield from ((f"plain {name}", {"plain": (name,)}) for name in names)


def ablate(
    trial: Trial, studies: Sequence[str], hold_out: Sequence[str], rows: int | None, epochs: int | None
) -> Records:
    """Figures 6 and 8 to 10, of the paper's network. With relations to hold out, Figure 7."""
    relations = _relations(trial.balanced, hold_out) if hold_out else ["all"]
    states = trial.states(trial.balanced, list(FEATURES.values()))
    epochs = epochs or trial.detector.request["options"].get("epochs", EPOCHS)
    records = []
    for relation in relations:
        held_out = relation if hold_out else None
        records += named(_ablated(trial, states, studies, held_out, rows, epochs), relation=relation)
    return records


def _ablated(
    trial: Trial, states: InnerStates, studies: Sequence[str], held_out: str | None, most: int | None, epochs: int
) -> Records:
    known, test = _without(trial.balanced, held_out, None) if held_out else (trial.balanced, trial.test)

    @functools.cache
    def trained(**changes: Any) -> Fitted:
        with quiet():
            return fit(fit_factoscope, states, capped(known, most), trial.seed, epochs=epochs, **changes)

    results = functools.cache(lambda **changes: tested(trained(**changes), states, test))
    records = []
    for study in studies:
        for name, changes in _variants(study, trial.k):
            log.info(f"Measuring the network with {name}" + (f", without {held_out}." if held_out else "."))
            records += named(results(**changes), study=study, method=name)
        if study == "support":
            records += named(_support_sizes(trained(), states, side_of(known, VALIDATION), test), study=study)
    return records


def _support_sizes(fitted: Fitted, states: InnerStates, pool: pd.DataFrame, test: pd.DataFrame) -> Records:
    network: Any = copy.deepcopy(fitted.scorer)
    records = []
    for size in sorted({min(size, len(pool)) for size in SUPPORT_SIZES}):
        network.forget_support()
        network.take_support(states, balanced_sample(pool, size))
        records += named(tested(Fitted(network, fitted.calibration), states, test), method=f"{size} support rows")
    return records
