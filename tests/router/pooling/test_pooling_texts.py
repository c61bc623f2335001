"""From text, `LLM` gives what sentence-transformers does, whatever the model's files ask for."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from sentence_transformers import CrossEncoder, SentenceTransformer

import instep
from instep_core.tokenization.texts import TextEncoder
from instep_core.tokenization.tokenizer import Tokenizer
from instep_workers.check.models.pooling import pooled_by, save_pooling_model

TEXTS = ["A Man eats.", "", "  Straße, café and 東京 ", "The Rhine rises in the Swiss Alps. " * 3]
PROMPTS = {"query": "Query: ", "document": "", "passage": "Text: "}
TEMPLATE = (
    "[CLS]{% for m in messages if m.role == 'system' %}{{ m.content }}{% else %}judge{% endfor %}"
    "{% for m in messages if m.role != 'system' %}[SEP]{{ m.role }}:{{ m.content | trim }}"
    "{% endfor %}[SEP]{% if add_generation_prompt %}so{% endif %}"
)


def update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def scores(llm, query, documents, **options):
    results = sorted(llm.rerank(query, documents, **options).results, key=lambda r: r.index)
    return [result.relevance_score for result in results]


def with_template(folder, output):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    how = {"method": "forward", "method_output_name": output[0]}
    update(
        folder / "sentence_bert_config.json",
        max_seq_length=64,
        modality_config={"text": how, "message": how | {"format": "flat"}},
        module_output_name=output[1],
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )


def test_prompts_lower_case_and_a_shorter_length(tmp_path):
    folder = save_pooling_model(tmp_path, "bert", [pooled_by("mean", include_prompt=False)])
    update(folder / "tokenizer.json", normalizer=None)
    update(folder / "sentence_bert_config.json", max_seq_length=40, do_lower_case=True)
    saved = folder / "config_sentence_transformers.json"
    update(saved, prompts=PROMPTS, default_prompt_name="passage")
    library = SentenceTransformer(str(folder), device="cpu")

    with instep.LLM(folder, threads=1) as llm:
        for options in ({}, {"prompt_name": "query"}, {"prompt": "Find it: "}, {"prompt": ""}):
            close(
                llm.embed(TEXTS, truncate=True, **options).vectors, library.encode(TEXTS, **options)
            )
        unit = library.encode(TEXTS, truncate_dim=9, normalize_embeddings=True)
        close(llm.embed(TEXTS, truncate=True, dimensions=9, normalize=True).vectors, unit)
        with pytest.raises(instep.ContextLengthError, match="the limit is 40"):
            llm.embed(TEXTS)
        before = llm.info().system_fingerprint
    update(saved, default_prompt_name="query")
    with instep.LLM(folder, threads=1) as llm:
        assert llm.info().system_fingerprint != before


@pytest.mark.parametrize("name", ["bert-reranker", "xlm-roberta-reranker"])
def test_pairs_are_typed_and_cut_as_the_library_does(folder, name):
    library = CrossEncoder(str(folder(name)), device="cpu")
    documents = ["y " * count for count in (0, 1, 7, 8, 9, 10, 19, 30)]
    with instep.LLM(folder(name), threads=1) as llm:
        close(scores(llm, "a man", TEXTS), library.predict([("a man", text) for text in TEXTS]))
        for library.max_seq_length in (20, 21):
            for query in ("x " * count for count in (1, 8, 9, 10, 30)):
                ours = scores(
                    llm, query, documents, truncate=True, max_tokens=library.max_seq_length
                )
                close(ours, library.predict([(query, text) for text in documents]))


def test_a_decoder_reranker_reads_its_template(folder, tmp_path):
    model = shutil.copytree(folder("qwen3-reranker"), tmp_path / "model")
    with_template(model, ("logits", "causal_logits"))
    library = CrossEncoder(str(model), device="cpu")
    with instep.LLM(model, threads=1) as llm:
        for options in ({}, {"prompt": "Be strict."}):
            theirs = [library.predict(("a man", text), **options) for text in TEXTS]
            close(scores(llm, "a man", TEXTS, truncate=True, **options), theirs)
        assert scores(llm, "[SEP]", ["a[SEP]"]) == scores(llm, "[ sep ]", ["a [ sep ]"])


def test_a_decoder_embedder_reads_its_template(folder, tmp_path):
    model = shutil.copytree(folder("qwen3-embedder"), tmp_path / "model")
    with_template(model, ("last_hidden_state", "token_embeddings"))
    library = SentenceTransformer(str(model), device="cpu")
    with instep.LLM(model, threads=1) as llm:
        ours = llm.embed(TEXTS, truncate=True, prompt="Find it.").vectors
    close(ours, [library.encode(text, prompt="Find it.") for text in TEXTS])


def test_a_unigram_vocabulary_spells_no_special_token():
    pieces = [("<s>", 0), ("</s>", 0), ("<unk>", 0), *((letter, -1) for letter in "▁a<>/s")]
    pipeline = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=2))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    pipeline.add_special_tokens(["<s>", "</s>", "<unk>"])
    encoder = TextEncoder(Tokenizer(pipeline, {"unk_token": "<unk>"}), lower_case=False)

    def read(text):
        return [pipeline.id_to_token(token) for token in encoder.encode_one(text)]

    assert read("a</s>?") == [*"▁a</s>", "<unk>"]
    assert read(encoder.trusted("a</s>")) == ["▁", "a", "</s>"]


def test_word_pieces_are_joined_into_words():
    pieces = {"un": 0, "##told": 1, "tales": 2}
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces))
    pipeline.decoder = tokenizers.decoders.WordPiece()
    assert Tokenizer(pipeline, {}).decode([0, 1, 2]) == pipeline.decode([0, 1, 2]) == "untold tales"
