"""Text to tokens and back: vocabularies, streaming and chat templates. No torch."""
