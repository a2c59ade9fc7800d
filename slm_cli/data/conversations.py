"""Conversations as training sequences, and the tokenizer that goes with them."""

from contextlib import suppress

from slm_cli.data.corpus import Corpus
from slm_cli.errors import SlmError
from slm_cli.text.chat import default_template
from slm_cli.text.tokenizer import Tokenizer


def template_of(tokenizer: Tokenizer) -> str | None:
    with suppress(SlmError):  # a vocabulary that cannot chat can still read plain text
        return tokenizer.chat_template or default_template(tokenizer)
    return None


def chat_tokenizer(corpus: Corpus, tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with the template and the stop tokens that `corpus` teaches."""
    theirs = corpus.tokenizer
    if (theirs.chat_template, theirs.eos_id) != (template_of(tokenizer), tokenizer.eos_id):
        raise SlmError(
            f"{corpus.folder} was prepared with another chat template than this model's. "
            "Give the conversations themselves."
        )
    # A base model's template may end replies with a token at which its config does not stop.
    end = int(corpus.sequence(0)[0][-1])
    is_new = end in tokenizer.controls.values() and end not in tokenizer.stop_ids
    stop_ids = (*tokenizer.stop_ids, *[end] * is_new)
    return tokenizer.with_settings(chat_template=theirs.chat_template, stop_ids=stop_ids)
