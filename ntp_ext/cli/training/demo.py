"""A model, a tokenizer and real text that need no download."""

from pydoc_data.topics import topics
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

END = "<|end|>"
BYTES = 256


def text() -> str:
    """Give the language reference that comes with Python, without its indentation."""
    paragraphs = (part for page in dict.fromkeys(topics.values()) for part in page.split("\n\n"))
    return "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def config() -> Any:
    return AutoConfig.for_model(
        "llama",
        vocab_size=BYTES + 1,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=BYTES,
    )


def tokenizer() -> Any:
    """Make a tokenizer with one token for each byte."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)
