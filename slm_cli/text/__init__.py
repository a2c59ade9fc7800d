"""Text to tokens and back: vocabularies, streaming, tokenizer training, chat templates. No torch."""
