"""What is read from sentence-transformers' files, and what is refused."""

import json
import shutil

import pytest

from instep_core.checkpoint.pooling import pooling_settings, pooling_weights, read_pooling
from instep_core.errors import ConfigError

BERT = {"model_type": "bert", "hidden_size": 8}
RERANKER = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
SAVED, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"


def modules(*kinds, package="sentence_transformers.models"):
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    pairs = zip(["Transformer", *kinds], paths, strict=True)
    return {"modules.json": [{"type": f"{package}.{kind}", "path": path} for kind, path in pairs]}


def dense(**settings):
    sizes = {"in_features": 8, "out_features": 4}
    return modules("Pooling", "Dense") | {POOLING: {}, DENSE: sizes | settings}


@pytest.fixture
def read(tmp_path):
    def read(files, config=BERT, weights=False):
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            text = json.dumps(value, indent=1).replace("\n", "\r\n")
            (tmp_path / name).write_text(text, "utf-8-sig")
        return read_pooling(tmp_path, config, weights=weights)

    return read


def test_a_folder_without_modules(read):
    assert read({}, {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}) is None
    bare = read({"tokenizer_config.json": {"model_max_length": 10**30}})
    assert (bare.task, bare.modes, bare.max_length) == ("embed", ("mean",), None)


def test_older_flags_concatenate_in_the_librarys_order(read):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    model = read(modules("Pooling", "Normalize") | {POOLING: flags})
    assert (model.modes, model.width, model.normalized) == (("max", "mean"), 16, True)


def test_the_same_modules_in_another_folder_are_equal(read, tmp_path, tmp_path_factory):
    model = read(dense())
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("new") / "copy")
    assert read_pooling(copy, BERT, weights=False) == model != read(dense(bias=False))


def test_a_rerankers_activation_is_found_in_each_place(read):
    identity = "torch.nn.modules.linear.Identity"
    assert read({}, RERANKER).sigmoid
    assert not read({}, RERANKER | {"sbert_ce_default_activation_function": identity}).sigmoid
    assert not read({}, RERANKER | {"sentence_transformers": {"activation_fn": identity}}).sigmoid
    assert not read(modules() | {SAVED: {"activation_fn": identity}}, RERANKER).sigmoid


@pytest.mark.parametrize(
    ("files", "config", "words"),
    [
        ({"modules.json": {"a": 1}}, BERT, "not a JSON list of modules"),
        (modules("SpladePooling"), BERT, "lists 'Transformer, SpladePooling'"),
        (modules("Pooling", package="custom_st"), BERT, "own code is never run"),
        (modules("Pooling/../.."), BERT, "expected a folder such as"),
        (modules("Pooling"), BERT, "Cannot read .*1_Pooling"),
        (modules("Pooling") | {POOLING: {"pooling_mode": [{}]}}, BERT, "pooling_mode in"),
        (dense(in_features=9), BERT, "expected 8, the width"),
        (dense(use_residual=True), BERT, "use_residual"),
        (dense(activation_function="torch.nn.ReLU"), BERT, "Identity or Tanh"),
        (dense(), BERT, "has no model.safetensors"),
        ({TRANSFORMER: {"max_seq_length": "256"}}, BERT, "expected a whole number"),
        ({TRANSFORMER: {"query_length": 32}}, BERT, "query_length"),
        ({SAVED: {"prompts": {}, "default_prompt_name": "query"}}, BERT, "default_prompt_name"),
        ({}, RERANKER | {"id2label": {"0": "no", "1": "yes"}}, "2 labels"),
        ({SAVED: {"activation_fn": "torch.nn.Tanh"}}, RERANKER, "Identity or Sigmoid"),
    ],
)
def test_what_would_give_other_results_is_refused(read, files, config, words):
    with pytest.raises(ConfigError, match=words):
        read(files, config, weights=True)


def test_only_the_modules_own_files_are_fetched():
    wanted = ["modules.json", TRANSFORMER, POOLING, DENSE]
    others = ["onnx/config.json", "2_Dense/pytorch_model.bin", "2_Dense/model.safetensors"]
    assert pooling_settings({*wanted, *others}) == wanted
    assert pooling_weights({*wanted, *others}) == others[-1:]
