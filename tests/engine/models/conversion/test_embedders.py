"""Sentence-transformers and ready-made embedding files, small enough to convert in a moment."""

import string

import gguf
import numpy as np
import pytest

from tests.engine.models import tiny
from tests.engine.models.stand_in_hub import REPO
from tests.engine.models.test_hub import pulled
from tests.engine.preparers import bill_for
from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common.config.schema import LimitSettings
from warmlane_common.errors import UserError
from warmlane_engine.backend.encoder import Encoder
from warmlane_engine.backend.input_tokenizers import input_tokenizer
from warmlane_engine.backend.model import Model
from warmlane_engine.embedding.prepare import EmbeddingPreparer
from warmlane_engine.limits import resolve_limits
from warmlane_engine.models.pull import pull

CONTROLS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
PIECES = [*CONTROLS, *string.ascii_lowercase, *(f"##{c}" for c in string.ascii_lowercase), "the"]
CONFIG = {
    "architectures": ["BertModel"],
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}
TEXTS = ["The café", "b [SEP] zebra ?"]


def modules(*names):
    paths = ["", *(f"{n}_{name}" for n, name in enumerate(names[1:], start=1))]
    types = [f"sentence_transformers.models.{name}" for name in names]
    return [{"type": kind, "path": path} for kind, path in zip(types, paths, strict=True)]


def tokenizer_of(model, normalizer):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": text, "special": True, **flags} for i, text in enumerate(CONTROLS)
        ],
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "model": model,
        **normalizer,
    }


WORD_PIECE = tokenizer_of(
    {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {text: i for i, text in enumerate(PIECES)},
    },
    {
        "normalizer": {"type": "BertNormalizer", "strip_accents": None}
        | dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    },
)
UNIGRAM = tokenizer_of(
    {
        "type": "Unigram",
        "unk_id": 1,
        "vocab": [[text, -2.0] for text in (*CONTROLS, *"▁abcdefghijklmnopqrstuvwxyz", "▁the")],
    },
    {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}},
)


def bert_weights():
    shapes = {
        "embeddings.word_embeddings": (64, 64),
        "embeddings.position_embeddings": (64, 64),
        "embeddings.token_type_embeddings": (2, 64),
        "embeddings.LayerNorm": (64,),
        "pooler.dense": (64, 64),
    }
    layer = {f"attention.self.{part}": (64, 64) for part in ("query", "key", "value")}
    layer |= {"attention.output.dense": (64, 64), "attention.output.LayerNorm": (64,)}
    layer |= {"intermediate.dense": (128, 64), "output.dense": (64, 128), "output.LayerNorm": (64,)}
    shapes |= {f"encoder.layer.0.{name}": shape for name, shape in layer.items()}
    draw, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = draw.normal(len(shape) == 1, 0.1, shape)
        if not name.endswith("_embeddings"):
            weights[f"{name}.bias"] = draw.normal(0, 0.1, shape[0])
    return weights


def write_bert(folder, changes=(), weights=None):
    files = {
        "config.json": CONFIG,
        "tokenizer.json": WORD_PIECE,
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "include_prompt": True},
        "sentence_bert_config.json": {"max_seq_length": 16},
    }
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    tiny.write_safetensors(folder / "model.safetensors", weights or bert_weights(), "F32")
    for name, data in (files | dict(changes)).items():
        if data is not None:
            tiny.write_json(folder / name, data)
    return folder


def rewritten(source, target, drop=(), change=lambda writer: None, **added):
    """As another converter might have written it."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, architecture)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture", *drop)):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in added.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def embedded(path, texts=TEXTS):
    """Token ids and vectors."""
    with Model(path, load="weights") as model:
        limits = resolve_limits(LimitSettings(), model.shape(), 2**30)
        inputs = list(map(input_tokenizer(model).encode, texts))
        with Encoder(model, limits, threads=2) as encoder:
            encoder.calibrate()
            return inputs, encoder.embed(inputs)


def test_pooling_normalization_and_length_are_the_repositorys_own(tmp_path):
    folder = write_bert(tmp_path / "bert")
    path = pull(str(folder))
    assert path.name == "model-F16.gguf"
    with Model(path, load="shape") as model:
        assert resolve_limits(LimitSettings(), model.shape(), 2**30).max_input_length == 16
    _, normalized = embedded(path)

    tiny.write_json(folder / "modules.json", modules("Transformer", "Pooling"))
    _, mean = embedded(pull(str(folder)))
    norms = np.linalg.norm(mean, axis=1, keepdims=True)
    assert norms.min() > 2 and mean / norms == pytest.approx(normalized, abs=1e-6)

    ends, (_, mean_of_both_ends) = [], embedded(pull(str(folder)), [""])
    for pooling in {"pooling_mode_cls_token": True}, {"pooling_mode": "lasttoken"}:
        tiny.write_json(folder / "1_Pooling/config.json", pooling)
        ends.append(embedded(pull(str(folder)), [""])[1])
    assert not np.allclose(*ends)
    assert np.mean(ends, axis=0) == pytest.approx(mean_of_both_ends, abs=1e-5)


@pytest.mark.parametrize(
    ("tokenizer", "texts"), [(WORD_PIECE, TEXTS), (UNIGRAM, ["the cafe", "a zebra"])]
)
def test_a_file_with_only_the_usual_keys_embeds_alike(tmp_path, tokenizer, texts):
    ours = pull(str(write_bert(tmp_path / "bert", {"tokenizer.json": tokenizer})))
    drop = ["tokenizer.huggingface", "sentence_transformers"]
    ids, vectors = embedded(rewritten(ours, tmp_path / "theirs.gguf", drop), texts)
    assert ids == embedded(ours, texts)[0]
    assert vectors == pytest.approx(embedded(ours, texts)[1])


async def test_a_decoder_with_a_pooling_type_embeds_and_forgets_each_input(tmp_path, tiny_gguf):
    path = rewritten(tiny_gguf, tmp_path / "decoder.gguf", pooling_type=gguf.PoolingType.LAST)
    ids, together = embedded(path)
    alone = np.concatenate([embedded(path, [text])[1] for text in TEXTS])
    assert (together * alone).sum(axis=1) == pytest.approx(1, abs=1e-3)
    assert together[0] @ together[1] < 0.9
    with Model(path, load="vocabulary") as model:
        preparer = EmbeddingPreparer(input_tokenizer(model), api.Model(max_input_length=2), True)
        request = api.EmbedRequest(inputs=TEXTS[:1], truncate=True)
        assert (
            await preparer.prepare(Submission(embed=request), bill_for())
        ).sequence.tokens == ids[0][:2]


@pytest.mark.parametrize(
    ("added", "words"),
    [({}, "names no pooling type"), ({"pooling_type": 4}, "is a reranker without its head")],
)
def test_an_encoder_that_makes_no_vectors_is_refused(tmp_path, added, words):
    ours = pull(str(write_bert(tmp_path / "bert")))
    path = rewritten(ours, tmp_path / "other.gguf", ["bert.pooling_type"], **added)
    with Model(path, load="shape") as model, pytest.raises(UserError, match=words):
        model.shape()


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("config.json", CONFIG | {"architectures": ["MPNetModel"]}, 'architecture is "MPNetModel"'),
        ("config.json", CONFIG | {"position_embedding_type": "relative_key"}, "not absolute"),
        ("config.json", CONFIG | {"hidden_act": "relu"}, "not gelu"),
        ("config.json", CONFIG | {"vocab_size": 32}, "57 ids and its weights 32"),
        ("config.json", CONFIG | {"num_hidden_layers": 2}, "missing from the weights"),
        ("modules.json", None, "no modules.json"),
        ("modules.json", modules("Transformer", "Pooling", "Dense"), 'models.Dense"'),
        ("modules.json", modules("Transformer"), "not Transformer, Pooling"),
        ("modules.json", {"type": 1}, "modules.json is wrong"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, 'pooling is "max_tokens"'),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, '"cls and mean"'),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", WORD_PIECE | {"post_processor": None}, "opening, closing"),
        (
            "config_sentence_transformers.json",
            {"prompts": {"query": "query: "}, "default_prompt_name": "query"},
            "default prompt",
        ),
    ],
)
def test_what_would_give_other_vectors_is_refused(tmp_path, name, data, words):
    with pytest.raises(UserError) as caught:
        pull(str(write_bert(tmp_path / "bert", {name: data})))
    assert words in str(caught.value)


def test_f16_stays_the_default_after_another_quantization_was_pulled(tmp_path, hub):
    folder = write_bert(tmp_path / "bert")
    files = [path for path in folder.rglob("*") if path.is_file()]
    hub.push({path.relative_to(folder).as_posix(): path.read_bytes() for path in files})
    small, default = pulled(f"{REPO}:Q4_0"), pulled(REPO)
    assert (small.name, default.name) == ("model-Q4_0.gguf", "model-F16.gguf")
    assert (embedded(small)[1] * embedded(default)[1]).sum(axis=1).min() > 0.98
