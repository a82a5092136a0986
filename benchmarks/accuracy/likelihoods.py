"""Compares lm-eval's log-likelihoods through a running server with those of its `hf` back end, on a local task."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

TOLERANCE = 0.01  # for each token
PASSAGE = (Path(__file__).parent.parent / "prompts" / "rename.txt").read_text()
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a large city on the Seine"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "100 °C"]),
    ("Question: what is 7 + 5?\nAnswer:", ["12", "thirteen", "7 + 5 = 12, of course."]),
    ("In Chinese, hello is", ["你好", "🌶", "bonjour"]),
    ("def square(x):\n    return", ["x * x", "None", "x ** 2  # squared"]),
    (PASSAGE, ["Here is the code:", "No.", PASSAGE[:400]]),
]


def write_task(folder: Path) -> None:
    rows = ({"question": question, "choices": choices, "label": 0} for question, choices in QUESTIONS)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))


def likelihoods(folder: Path, back_end: str, **settings: str) -> list[tuple[float, bool]]:
    """For each choice: its log-likelihood, and whether it is the greedy continuation."""
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    results = lm_eval.simple_evaluate(back_end, settings, ["local"], batch_size=4, device="cpu", task_manager=tasks)
    samples = sorted(results["samples"]["local"], key=lambda sample: sample["doc_id"])
    return [answer for sample in samples for answer in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name))
        ours = likelihoods(folder, "local-completions", model=options.model, base_url=f"{options.url}/v1/completions")
        theirs = likelihoods(folder, "hf", pretrained=options.model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    lengths = [len(tokenizer.tokenize(f" {choice}")) for _, choices in QUESTIONS for choice in choices]
    gaps = [abs(a[0] - b[0]) / length for a, b, length in zip(ours, theirs, lengths, strict=True)]
    agreeing = sum(a[1] == b[1] for a, b in zip(ours, theirs, strict=True))
    print(f"{len(gaps)} continuations of {sum(lengths)} tokens; the largest difference for a token is {max(gaps):.4f}")
    print(f"is_greedy agrees on {agreeing}")
    sys.exit(max(gaps) > TOLERANCE)


if __name__ == "__main__":
    main()
