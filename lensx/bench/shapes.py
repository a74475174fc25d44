"""Models of real shapes with random weights, and prompts and a tokenizer to go with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lensx.errors import LensxError


def _llama(hidden: int, neurons: int, blocks: int, heads: int, key_heads: int, vocab: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": neurons, "num_hidden_layers": blocks, "vocab_size": vocab}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 8192}
    return {"model_type": "llama", **sizes}


SHAPES: dict[str, dict[str, Any]] = {
    "llama3-8b": _llama(4096, 14336, 32, 32, 8, 128256),
    "pythia-6.9b": _llama(4096, 16384, 32, 32, 32, 50432) | {"model_type": "gpt_neox", "max_position_embeddings": 2048},
    "gpt2-xl": {"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25},
    "gpt2": {"model_type": "gpt2"},
    "smollm2-135m": _llama(576, 1536, 30, 9, 3, 49152),
    "tiny": _llama(64, 192, 2, 4, 2, 2048),
}


def config_of(shape: str) -> Any:
    if shape not in SHAPES:
        raise LensxError(f"Unknown shape {shape!r}. Use one of: {', '.join(SHAPES)}.")
    return transformers.AutoConfig.for_model(**SHAPES[shape])


def skew_(head: torch.Tensor) -> torch.Tensor:
    """Makes low ids win, as in real vocabularies. Uniform logits would hide the cost of winners that cluster."""
    vocab, hidden = head.shape
    reach = 1 + 2 * torch.arange(1, vocab + 1, device=head.device) ** -0.25
    return head.normal_(std=2 / hidden**0.5).mul_(reach[:, None].to(head.dtype))


def random_model(shape: str, device: torch.device, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with device, torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config_of(shape), dtype=dtype)
        skew_(model.get_output_embeddings().weight)
    model.generation_config.eos_token_id = None  # every tool generates the same number of tokens
    return model.eval().requires_grad_(False)


def train_tokenizer(texts: Sequence[str], vocab: int) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab, special_tokens=["<pad>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*texts, *[" A B C D"] * 99], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def random_texts(count: int, words: float, seed: int = 0) -> list[str]:
    """Of about that many made-up words each, with Zipf's frequencies and the spread of lengths of real prefixes."""
    rng = np.random.default_rng(seed)
    syllables = np.array([c + v for c in "bdfgklmnprstvz" for v in "aeiou"])
    lexicon = np.array(["".join(word) for word in np.random.default_rng(0).choice(syllables, (1000, 2))])
    weights = 1 / np.arange(3, len(lexicon) + 3)
    lengths = np.clip(rng.lognormal(np.log(words) - 0.32, 0.8, count), 2, 6 * words).astype(int)
    return [" ".join(rng.choice(lexicon, length, p=weights / weights.sum())) for length in lengths]


def random_questions(count: int) -> list[dict[str, Any]]:
    """Four-shot prompts of MMLU's layout and length."""
    parts = iter(random_texts(4 * (count + 4), 3, seed=1))
    asked = [
        f"Question: {question}\n" + "".join(f"({letter}) {next(parts)}\n" for letter in "ABCD") + "Answer:"
        for question in random_texts(count + 4, 15, seed=2)
    ]
    shots = "".join(f"{question} {letter}\n" for question, letter in zip(asked, "CADB"))
    return [{"text": shots + question, "options": list("ABCD")} for question in asked[4:]]
