"""Small tokenizers and templates that are built as those of the published families are."""

import json
from functools import cache

import tokenizers

from slm_cli.text.pipeline import LLAMA3_PATTERN, QWEN_PATTERN, added_token, byte_level_bpe
from slm_cli.text.vocabularies import hf_tokenizer
from tests.text.conftest import LINES

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou \"help\".<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = (
    CHATML.replace(
        "m.content",
        "m.content.split('</think>')[-1].lstrip('\\n') if m.role == 'assistant' and '</think>' in m.content "
        "else m.content",
    )
    + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
DATED = (
    "{{ bos_token }}Today: {{ strftime_now('%d %b %Y') }}"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant\n\n{% endif %}"
)
GEMMA = (
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% for m in messages[has_system | int:] %}<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{{ messages[0].content + '\\n\\n' if has_system and loop.first }}{{ m.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def _trained(definition, alphabet, lines=LINES):
    model = tokenizers.Tokenizer.from_str(json.dumps(definition))
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator(lines, trainer)
    return json.loads(model.to_str())


def _finished(definition, controls, others=()):
    vocab = definition["model"]["vocab"]
    for name in (*others, *controls):
        token = vocab.setdefault(name, len(vocab))
        definition["added_tokens"].append(added_token(token, name, special=name in controls))
    return hf_tokenizer(json.dumps(definition).encode())


def _byte_level(pattern):
    lines = [*LINES, *["12345 2024"] * 200]
    return _trained(
        byte_level_bpe({}, [], pattern=pattern), tokenizers.pre_tokenizers.ByteLevel.alphabet(), lines
    )


@cache
def qwen_like(*more_controls):
    definition = _byte_level(QWEN_PATTERN) | {"normalizer": {"type": "NFC"}}
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *more_controls]
    tokenizer = _finished(definition, controls, ["<think>", "</think>"])
    stop_ids = (tokenizer.eos_id, tokenizer.controls["<|im_end|>"])
    return tokenizer.with_settings(chat_template=CHATML, stop_ids=stop_ids)


@cache
def llama3_like():
    """The word Hello is one token only because a word that is in the vocabulary is not merged."""
    definition = _byte_level(LLAMA3_PATTERN)
    definition["model"]["ignore_merges"] = True
    definition["model"]["vocab"]["Hello"] = len(definition["model"]["vocab"])
    tokenizer = _finished(
        definition, ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"]
    )
    start, end, _, end_of_turn = tokenizer.controls.values()
    return tokenizer.with_settings(chat_template=DATED, bos_id=start, stop_ids=(end, end_of_turn))


@cache
def pythia_like():
    """Runs of spaces are added tokens, spelt with real spaces."""
    definition = byte_level_bpe({}, []) | {"normalizer": {"type": "NFC"}}
    definition = _trained(definition, tokenizers.pre_tokenizers.ByteLevel.alphabet())
    return _finished(definition, ["<|endoftext|>"], [" " * length for length in range(8, 1, -1)])


@cache
def gemma_like():
    """No space goes before a text. Runs of newlines and of ▁ are added tokens, and the first merges too."""
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": True}
    definition = byte_level_bpe({}, []) | {"pre_tokenizer": metaspace}
    definition = _trained(definition, ["\n"], [" ".join(line.split()) for line in LINES])
    model = definition["model"] | {"byte_fallback": True, "unk_token": "<unk>"}
    runs = [character * length for length in (4, 3, 2) for character in "\n▁"]
    model["merges"][:0] = [[run[:cut], run[cut:]] for run in runs for cut in range(len(run) - 1, 0, -1)]
    for byte in range(256):
        model["vocab"][f"<0x{byte:02X}>"] = len(model["vocab"])
    unescape = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    definition |= {
        "model": model,
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": [unescape, {"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    controls = ["<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>", "<image_soft_token>"]
    tokenizer = _finished(definition, controls, ["\n", *reversed(runs), "<b>"])
    stop_ids = (tokenizer.eos_id, tokenizer.controls["<end_of_turn>"])
    return tokenizer.with_settings(chat_template=GEMMA, bos_id=tokenizer.usual_bos_id, stop_ids=stop_ids)
