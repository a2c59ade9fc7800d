"""The name under which a version-1 run cached its tokens, so that its resume need not fetch them again."""

from slm_cli.data.conversations import template_of
from slm_cli.data.rows import ending
from slm_cli.data.sources import Source, hash_files, hash_values
from slm_cli.progress import Progress
from slm_cli.text.tokenizer import Tokenizer


def cache_key(source: Source, tokenizer: Tokenizer, progress: Progress) -> str:
    content = str(source) if source.is_stream else hash_files(source.files, progress, source.size)
    endings = [ending(path) for path in source.files]
    fingerprint = hash_values(content, source.text_field, source.encoding, endings)
    settings = (tokenizer.digest, tokenizer.bos_id, tokenizer.eos_id, template_of(tokenizer))
    return hash_values(1, fingerprint, settings)
