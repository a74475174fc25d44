"""Every analysis by name, with how its result is laid out and read. Imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Analysis:
    value: str  # the result's main variable
    along: str  # the dimension down a table, and across a figure
    series: str | None  # the dimension across a table, with a line each in a figure
    label: str
    reading: str  # one sentence on how to read it
    needs: str = "top_id"  # an array, without which a store does not support it


ANALYSES = {
    "flip-rate": Analysis(
        "flip_rate", "layer", "bucket", "Share of guesses overturned",
        "How often a layer's best token is not the final prediction, by how frequent that token is.",
    ),
    "frequency-onset": Analysis(
        "share", "layer", "bucket", "Share of best tokens",
        "Where the most frequent tokens take most of a layer's guesses, it is guessing from corpus statistics.",
    ),
    "crossing": Analysis(
        "mean_layer", "threshold", "crossing", "Mean layer",
        "The layer where the final prediction first ranks within a threshold, and the one from which it stays.",
    ),
    "early-exit": Analysis(
        "share", "layer", None, "Share that match the final prediction",
        "How often stopping at a layer would already give the model's final prediction.",
    ),
    "options": Analysis(
        "mean_rank", "layer", "option", "Mean rank",
        "The options' ranks fall as the model collects them, and from the transition layer it chooses among them.",
        "option_rank",
    ),
    "patching": Analysis(
        "share", "layer", "outcome", "Share of predictions",
        "Once the source's options win, the patched state already carries its task.",
        "patched_id",
    ),
    "mean-probability": Analysis(
        "probability", "frequency_rank", "layer", "Mean probability",
        "A faithful lens gives each token, on average, the probability that the last layer gives it.",
        "probability_moments",
    ),
    "top-tokens": Analysis(
        "share", "layer", "token_id", "Share of rows won",
        "The tokens that are most often a layer's best guess.",
    ),
}  # fmt: skip
