"""See what every layer of a language model predicts, over millions of prompts."""

__version__ = "0.1.0"
