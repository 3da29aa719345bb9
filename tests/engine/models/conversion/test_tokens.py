"""Converted models tokenize, end and chat as their originals do."""

import json

import pytest
import tokenizers

from tests.engine.models import tiny
from tests.engine.models.puller import refusal
from warmlane_engine.backend.model import Model
from warmlane_engine.input.tokenizer import Tokenizer
from warmlane_engine.models.pull import pull

TEXT = "Hello there, 12345 worlds   aren't\n\n so tall:\n    indented 🦀</s> or<|im_end|>then"
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def own_ids(folder):
    return list(
        tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile().encode(TEXT).ids
    )


def converted_ids(path):
    with Model(path, load="vocabulary") as model:
        return Tokenizer(model.vocabulary()).encode_raw(TEXT)


def converted(folder, attribute):
    with Model(pull(str(folder)), load="vocabulary") as model:
        return getattr(model.vocabulary(), attribute)


def test_the_real_model_keeps_its_ids_and_template(checkpoint, model_path):
    assert converted_ids(model_path) == own_ids(checkpoint)
    settings = json.loads((checkpoint / "tokenizer_config.json").read_text())
    assert converted(model_path, "chat_template") == settings["chat_template"]


def test_another_splitter_is_found_by_trying(folder, tokenizer):
    tokenizer["model"]["ignore_merges"] = True
    tokenizer["pre_tokenizer"]["pretokenizers"] = [
        {
            "type": "Split",
            "pattern": {"Regex": LLAMA3_SPLIT},
            "behavior": "Isolated",
            "invert": False,
        },
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
    ]
    before = own_ids(folder)
    tiny.write_json(folder / "tokenizer.json", tokenizer)
    assert converted_ids(pull(str(folder))) == own_ids(folder) != before


def test_a_sentencepiece_tokenizer_keeps_its_ids_and_bos(tmp_path):
    folder = tiny.write_checkpoint(
        tmp_path / "tiny", tiny.sentencepiece_tokenizer(), bos_token_id=1
    )
    ids = converted_ids(pull(str(folder)))
    assert ids == own_ids(folder)
    assert ids[0] == 1


def test_a_tokenizer_that_llama_cpp_cannot_match_is_refused(folder, tokenizer, cache):
    tiny.write_json(folder / "tokenizer.json", tokenizer | {"normalizer": {"type": "Lowercase"}})
    assert 'token ids would differ from its own tokenizer\'s, for "Hello world"' in refusal(folder)
    assert not list(cache.rglob("*.gguf"))


def test_a_tokenizer_larger_than_the_embedding_is_refused(tmp_path, tokenizer):
    folder = tiny.write_checkpoint(tmp_path / "small", tokenizer, vocab_size=1024)
    assert "its tokenizer has 2,000 ids and its weights 1,024" in refusal(folder)


def test_a_checkpoint_without_tokenizer_json_is_refused(folder):
    (folder / "tokenizer.json").unlink()
    assert "no tokenizer.json" in refusal(folder)


def test_every_end_of_turn_id_ends_an_answer(folder):
    assert not {7, 8, 9} & set(converted(folder, "end_ids"))
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": [7, 8, 9]})
    assert {7, 8, 9} <= set(converted(folder, "end_ids"))


def test_more_end_ids_than_gguf_can_hold_are_refused(folder):
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": [7, 8, 9, 10]})
    assert "would not stop at its end token 10" in refusal(folder)


@pytest.mark.parametrize(
    ("setting", "file", "expected"),
    [
        (None, None, None),
        ("old", "new", "new"),
        ([{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}], None, "b"),
    ],
)
def test_the_chat_template_is_found_wherever_it_is_kept(folder, setting, file, expected):
    tiny.write_json(folder / "tokenizer_config.json", {"chat_template": setting})
    if file:
        (folder / "chat_template.jinja").write_text(file)
    assert converted(folder, "chat_template") == expected


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_a_metaspace_tokenizer_such_as_mistrals_keeps_its_ids(tmp_path, scheme):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    tokenizer = tiny.sentencepiece_tokenizer() | {"normalizer": None, "pre_tokenizer": metaspace}
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, bos_token_id=1)
    assert converted_ids(pull(str(folder))) == own_ids(folder)
