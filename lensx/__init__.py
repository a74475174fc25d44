"""See what every layer of a language model predicts, over millions of prompts."""

import importlib
from typing import Any

__version__ = "0.2.0"

# Imported on first use, so that `lensx --help` is instant and analyses never load torch.
_EXPORTS = {
    "LensxError": "errors.LensxError",
    "load": "engine.model.load",
    "load_lens": "engine.lens_files.load_lens",
    "extract": "engine.extract.extract",
    "estimate": "engine.extract.estimate",
    "patch": "engine.extract.patch",
    "frequencies": "engine.frequencies.frequencies",
    "train_lens": "engine.training.train.train_lens",
    "evaluate_lens": "engine.training.evaluate.evaluate_lens",
    "judge": "engine.judge.judge",
    "train_detector": "detector.train.train_detector",
    "adapt_detector": "detector.train.adapt_detector",
    "load_detector": "detector.detector.load_detector",
    "evaluate_detector": "questioning.evaluate_detector",
    "plot_detector": "detector.figures.plot_detector",
    "check": "checking.check",
    "benchmark": "bench.suite.bench",
    "prefixes": "prompts.prefixes.prefixes",
    "facts": "prompts.facts.facts",
    "choices": "prompts.choices.choices",
    "templates": "prompts.templates.templates",
    "open": "store.reader.open_store",
    "column": "store.tables.column",
    "info": "store.health.info",
    "verify": "store.health.verify",
    "repair": "engine.job.repair",
    "flip_rate": "analyses.frequency.flip_rate",
    "frequency_onset": "analyses.frequency.frequency_onset",
    "top_tokens": "analyses.frequency.top_tokens",
    "mean_probability": "analyses.frequency.mean_probability",
    "crossing": "analyses.depth.crossing",
    "early_exit": "analyses.depth.early_exit",
    "options": "analyses.tasks.options",
    "patching": "analyses.tasks.patching",
    "trace": "tracing.trace",
    "report": "analyses.report.report",
    "export": "store.export.export",
    "table": "analyses.results.table",
    "plot": "analyses.figures.plot",
}
__all__ = [name for name in _EXPORTS if name != "open"]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'lensx' has no attribute {name!r}")
    module, _, attribute = _EXPORTS[name].rpartition(".")
    return getattr(importlib.import_module(f"lensx.{module}"), attribute)


def __dir__() -> list[str]:
    return [*_EXPORTS, "__version__"]
