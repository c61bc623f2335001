"""lm-eval on tasks in local files, with the tokenizer that the server offers."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}


@pytest.fixture
def evaluate(real, tmp_path):
    rows = tmp_path / "capitals.jsonl"
    lines = (
        json.dumps({"country": country, "capital": capital, "label": label})
        for label, (country, capital) in enumerate(CAPITALS.items())
    )
    rows.write_text("\n".join(lines))
    common = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
    }

    def evaluate(task, backend="local-completions", route="completions", **options):
        return lm_eval.simple_evaluate(
            model=backend,
            model_args={"model": real.model, "base_url": f"{real.url}/v1/{route}"},
            tasks=[common | task],
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
            **options,
        )

    return evaluate


def test_log_likelihoods_choose_the_right_answers(evaluate):
    task = {
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    assert evaluate(task, batch_size=4)["results"]["capitals"]["acc,none"] == 1


@pytest.mark.parametrize("chat", [False, True])
def test_generation_stops_where_the_task_says(evaluate, chat):
    task = {
        "output_type": "generate_until",
        "doc_to_text": "What is the capital of {{country}}?"
        if chat
        else "The capital of France is Paris. The capital of {{country}} is",
        "doc_to_target": "capital",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 16},
        "metric_list": [{"metric": "exact_match"}],
    }
    options = {"backend": "local-chat-completions", "route": "chat/completions"} if chat else {}
    samples = evaluate(task, apply_chat_template=chat, **options)["samples"]["capitals"]

    assert len(samples) == len(CAPITALS)
    for sample in samples:
        assert sample["filtered_resps"][0].endswith(sample["target"])
