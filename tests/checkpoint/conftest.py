from tests.text.conftest import byte_level, cyberslm, gpt2, llama2, metaspace, trained

__all__ = ["byte_level", "cyberslm", "gpt2", "llama2", "metaspace", "trained"]
