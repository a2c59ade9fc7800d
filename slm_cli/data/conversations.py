"""The tokenizer that goes with prepared conversations."""

from contextlib import suppress

import numpy as np

from slm_cli.data.corpus import Corpus
from slm_cli.errors import SlmError
from slm_cli.text.templates import template_source
from slm_cli.text.tokenizer import Tokenizer


def template_of(tokenizer: Tokenizer) -> str | None:
    with suppress(SlmError):  # a vocabulary that cannot chat can still read plain text
        return template_source(tokenizer)
    return None


def chat_tokenizer(corpus: Corpus, tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with the template and the stop tokens that `corpus` teaches."""
    template = template_of(tokenizer)
    if (template_of(corpus.tokenizer), corpus.tokenizer.eos_id) != (template, tokenizer.eos_id):
        raise SlmError(
            f"{corpus.folder} was prepared with another chat template than this model's. "
            "Give the conversations themselves."
        )
    # A base model's template may end replies with a token at which its config does not stop.
    assert corpus.ends is not None
    reply_ends = set(np.unique(corpus.shards[0][corpus.ends - 1]).tolist())
    new_stops = sorted(reply_ends.intersection(tokenizer.controls.values()).difference(tokenizer.stop_ids))
    return tokenizer.with_settings(chat_template=template, stop_ids=(*tokenizer.stop_ids, *new_stops))
