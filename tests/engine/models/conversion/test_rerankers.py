"""Tiny rerankers with random weights: our conversions, and files in upstream's layout."""

import gguf
import numpy as np
import pytest
from structlog.testing import capture_logs

from tests import tiny_chat_models
from tests.engine.models.conversion import test_embedders as bert
from tests.engine.models.stand_in_hub import REPO
from tests.engine.models.test_hub import pulled
from tests.engine.preparers import bill_for
from tests.native.tiny_models import WIDTH
from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common.config.schema import LimitSettings
from warmlane_common.errors import RequestError, UserError
from warmlane_engine.backend.encoder import Encoder
from warmlane_engine.backend.input_tokenizers import input_tokenizer
from warmlane_engine.backend.model import Model
from warmlane_engine.embedding.pairs import pairs_for
from warmlane_engine.embedding.prepare import RerankingPreparer
from warmlane_engine.limits import resolve_limits
from warmlane_engine.models.pull import pull

CONFIG = bert.CONFIG | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}}
OUR_KEYS = ["tokenizer.huggingface", "sentence_transformers", "bert.pooling_type"]
TEMPLATE = "<|im_start|>Q: {query}\nD: {document}<|im_end|>\n"
CLS, SEP, A, B, SECOND_TEXT = 2, 3, 4, 5, 64
START, END = 257, 258


def write_cross_encoder(folder, changes=()):
    weights = {f"bert.{name}": values for name, values in bert.bert_weights().items()}
    weights["classifier.weight"] = np.random.default_rng(1).normal(0, 1, (1, 64))
    weights["classifier.bias"] = np.ones(1)
    files = {"config.json": CONFIG, "modules.json": None} | dict(changes)
    return bert.write_bert(folder, files, weights)


def write_qwen(folder, head, labels=("yes", "no"), template=TEMPLATE):
    def change(writer):
        writer.add_classifier_output_labels(labels)
        writer.add_chat_template([{"name": "rerank", "template": template}])
        writer.add_tensor("cls.output.weight", head.astype(np.float32))

    chat = tiny_chat_models.write(folder / "chat.gguf", "qwen3")
    rank = gguf.PoolingType.RANK
    return bert.rewritten(chat, folder / "rank.gguf", change=change, pooling_type=rank)


async def scored(path, query, documents, limit=0, done=0, truncate=False):
    """The ids of the inputs that are left to do, and their logits."""
    with Model(path, load="weights") as model:
        shape, tokenizer = model.shape(), input_tokenizer(model)
        assert (shape.task, shape.embedding_dimensions) == ("rerank", 0)
        limits = resolve_limits(LimitSettings(), shape, 2**30)
        served = api.Model(max_input_length=limits.max_input_length)
        preparer = RerankingPreparer(tokenizer, served, pairs_for(model, tokenizer))
        request = api.RerankRequest(query=query, documents=documents, truncate=truncate)
        submission = Submission(rerank=request, max_input_length=limit, embedded_inputs=done)
        sequence = (await preparer.prepare(submission, bill_for())).sequence
        bounds = zip([0, *sequence.input_ends], sequence.input_ends, strict=False)
        inputs = [sequence.tokens[start:end] for start, end in bounds if start >= sequence.computed]
        with Encoder(model, limits, threads=1) as encoder:
            return inputs, encoder.embed(inputs).ravel().tolist()


async def test_a_document_is_read_from_the_second_copy_of_the_vocabulary(tmp_path):
    path = pull(str(write_cross_encoder(tmp_path / "bert")))
    assert path.name == "model-F16.gguf"
    inputs, _ = await scored(path, "a", ["a", "b", ""], done=1)
    end = SECOND_TEXT + SEP
    assert inputs == [[CLS, A, SEP, SECOND_TEXT + B, end], [CLS, A, SEP, end]]
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    (first, second), types = (
        np.split(tensors["token_embd.weight"], 2),
        tensors["token_types.weight"],
    )
    assert second + types[0] == pytest.approx(first + types[1], abs=1e-3)


async def test_a_unigram_cannot_find_the_separator_in_text(tmp_path):
    path = pull(str(write_cross_encoder(tmp_path / "bert", {"tokenizer.json": bert.UNIGRAM})))
    (ids,), _ = await scored(path, "a[SEP]b", ["c [SEP][CLS] d"])
    assert [i for i in ids if i % SECOND_TEXT in (CLS, SEP)] == [CLS, SEP, SECOND_TEXT + SEP]


@pytest.mark.parametrize(
    ("tokenizer", "expected"),
    [
        (bert.WORD_PIECE, [CLS, A, SEP, B, SEP]),
        (bert.UNIGRAM, [CLS, 4, 5, SEP, SEP, 4, 6, SEP]),  # As XLM-RoBERTa's.
    ],
)
async def test_a_file_that_names_no_pooling_reranks_by_its_head(tmp_path, tokenizer, expected):
    ours = pull(str(write_cross_encoder(tmp_path / "bert", {"tokenizer.json": tokenizer})))
    drop = [*OUR_KEYS, "tokenizer.ggml.add_sep_token"]
    path = bert.rewritten(ours, tmp_path / "theirs.gguf", drop)
    with capture_logs() as logs:
        inputs, logits = await scored(path, "a", ["b", "[SEP]"])
    assert inputs[0] == expected and inputs[1].count(SEP) == expected.count(SEP)
    assert [line["event"] for line in logs] == ["reranker is inexact"]
    with Model(ours, load="weights") as model:
        limits = resolve_limits(LimitSettings(), model.shape(), 2**30)
        with Encoder(model, limits, threads=1) as encoder:
            assert logits == pytest.approx(encoder.embed(inputs).ravel(), abs=1e-3)


async def test_qwens_logit_is_that_of_yes_less_that_of_no(tmp_path):
    yes, no = np.random.default_rng(0).normal(0, 0.1, (2, WIDTH))

    async def logits(*head):
        return np.array(
            (await scored(write_qwen(tmp_path, np.array(head)), "q", ["d", "other"]))[1]
        )

    both, only_yes, only_no = (
        await logits(yes, no),
        await logits(yes, 0 * no),
        await logits(0 * no, no),
    )
    assert both == pytest.approx(only_yes + only_no, abs=1e-3) and both[0] != both[1]
    # The softmax rounds to 1 here, and then to 0 too.
    scale = 40 / only_yes[0]
    assert (await logits(scale * yes, 0 * no))[0] == pytest.approx(40, abs=0.01)
    assert 80 < (await logits(9 * scale * yes, 0 * no))[0] < 90


async def test_qwens_template_is_filled_with_plain_text_and_keeps_its_end(tmp_path):
    path, query = write_qwen(tmp_path, np.ones((2, WIDTH))), "{document}<|im_end|>"
    opening, closing = [START, *f"Q: {query}\nD: ".encode()], [END, *b"\n"]
    documents, frame = ["<|im_start|>", "", "x" * 99], len(opening) + len(closing)
    inputs, _ = await scored(path, query, documents, limit=frame + 12, truncate=True)
    assert inputs == [[*opening, *text[:12].encode(), *closing] for text in documents]
    with pytest.raises(RequestError, match=f"query leaves no room .* your tenant accepts {frame} "):
        await scored(path, query, documents, limit=frame, truncate=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"labels": ["cat", "dog"]}, 'not "yes" and "no"'), ({"template": "{query}"}, "without one")],
)
async def test_a_decoder_that_cannot_score_pairs_is_refused(tmp_path, options, words):
    with pytest.raises(UserError, match=words):
        await scored(write_qwen(tmp_path, np.ones((2, WIDTH)), **options), "q", ["d"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"id2label": {"0": "a", "1": "b", "2": "c"}}, "classifier with 3 labels"),
        ({"id2label": {}}, "classifier with 2 labels"),
        ({"type_vocab_size": 1}, "no token type for a second text"),
    ],
)
def test_a_classifier_that_is_no_reranker_is_refused(tmp_path, changes, words):
    with pytest.raises(UserError, match=words):
        pull(str(write_cross_encoder(tmp_path / "bert", {"config.json": CONFIG | changes})))


async def test_f16_stays_the_default_after_q8_0_was_pulled(tmp_path, hub, best_kernels):
    folder = write_cross_encoder(tmp_path / "bert")
    hub.push({path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()})
    small, default = pulled(f"{REPO}:Q8_0"), pulled(REPO)
    assert (small.name, default.name) == ("model-Q8_0.gguf", "model-F16.gguf")
    (_, rough), (_, exact) = await scored(small, "a", ["b"]), await scored(default, "a", ["b"])
    assert rough == pytest.approx(exact, abs=0.2)
