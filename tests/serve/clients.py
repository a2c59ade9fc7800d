"""The server against two real clients: lm-evaluation-harness, and Chromium on the chat page.

python -m tests.serve.clients [SCREENSHOT.png]
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from benchmarks.common import SLM
from benchmarks.servers import running
from slm_cli.serve.access import Access
from tests.decode.fakes import fake_engine
from tests.serve.servers import parrot, served, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANIMALS = {
    "dog": "barks",
    "cat": "purrs softly",
    "cow": "moos",
    "bee": "buzzes about",
    "duck": "quacks",
    "owl": "hoots",
}


def questions():
    rng = random.Random(0)
    for _ in range(60):
        (animal, sound), *others = rng.sample(sorted(ANIMALS.items()), 4)
        choices = rng.sample([sound, *(other for _, other in others)], 4)
        context = f"{rng.choice(['At night', 'In the café', 'Now and then', 'On day 3'])}, the {animal}"
        yield {"context": context, "choices": choices, "answer": choices.index(sound)}


def check_lm_eval(folder):
    import lm_eval
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    path = folder / "questions.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in questions()))
    ours = json.loads(subprocess.check_output([*SLM, "eval", "--ckpt", MODEL, "--choices", path, "--json"]))
    task = {
        "task": "animals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    with running([*SLM, "serve", "--ckpt", MODEL]) as server:
        for tokenizer in ("remote", "huggingface"):
            client = LocalCompletionsAPI(
                f"{server.url}/v1/completions", tokenizer, model=MODEL, batch_size=16
            )
            theirs = lm_eval.evaluate(client, lm_eval.tasks.get_task_dict([task]))["results"]["animals"]
            scores = theirs["acc,none"], theirs["acc_norm,none"]
            print(f"lm-eval with the {tokenizer} tokenizer: {scores}; slm eval: {ours}")
            assert scores == (ours["accuracy"], ours["accuracy_norm"]) and 0 < min(scores) < 1
            asked = Instance("generate_until", {}, ("The capital of France is", {"until": ["."]}), 0)
            assert client.generate_until([asked]) == [" Paris"]


def check_page(screenshot):
    engine = fake_engine(parrot, block_size=100_000)
    with served(engine, Access("secret")) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, errors = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        status, text, reply = (
            page.get_by_role("status"),
            page.get_by_label("Your text"),
            page.locator(".content").last,
        )

        def send(message):
            expect(page.locator("#send")).to_have_text("Send")
            text.fill(message)
            text.press("Enter")

        expect(status).to_contain_text("needs its API key")
        page.get_by_label("API key").fill("secret")
        text.focus()
        expect(page.locator("h1")).to_have_text("demo")
        expect(page.get_by_label("Mode")).to_have_value("continue")  # it has no chat template
        send("Once")
        expect(status).to_contain_text("512 tokens")
        expect(status).to_contain_text("Cut at the length limit")

        page.get_by_role("button", name="Start over").click()
        page.get_by_label("Mode").select_option("chat")
        markup = '<img src=x onerror="document.title=1"><b>é😀</b>'
        send(f"«<think>hm</think>{markup}»")
        expect(reply).to_have_text(markup)
        expect(page.locator(".reasoning")).to_have_text("hm")
        assert page.locator("main img, main b").count() == 0 and page.title() == "demo"
        send("«Second»")
        expect(reply).to_have_text("Second")
        assert [turn["role"] for turn in requests[-1].post_data_json["messages"]] == [
            "user",
            "assistant",
            "user",
        ]
        send("a" * 100_001)
        expect(status).to_contain_text("maximum context length")
        expect(text).to_have_value("a" * 100_001)

        page.get_by_text("Settings").click()
        page.get_by_label("New tokens").fill("90000")
        page.get_by_role("button", name="Send").focus()
        if screenshot:
            page.screenshot(path=screenshot)
        page.get_by_label("Mode").select_option("continue")
        send("Once")
        wait_until(lambda: page.title() and engine.unfinished)
        page.get_by_role("button", name="Stop").click()
        wait_until(lambda: not engine.unfinished)
        assert not errors and all(request.url.startswith(server.url) for request in requests)
    print("The page works in Chromium.")


if __name__ == "__main__":
    check_page(sys.argv[1] if sys.argv[1:] else None)
    with tempfile.TemporaryDirectory() as scratch:
        check_lm_eval(Path(scratch))
