"""Converted models tokenize, end and chat as their originals do."""

import json

import gguf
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


def test_named_templates_are_kept_under_llama_cpps_keys(folder):
    def templates():
        fields = gguf.GGUFReader(pull(f"{folder}:Q8_0")).fields
        prefix = "tokenizer.chat_template"
        return {k.removeprefix(prefix): v.contents() for k, v in fields.items() if prefix in k}

    listed = [{"name": name, "template": name.upper()} for name in ("tool_use", "default", "r-g")]
    tiny.write_json(folder / "tokenizer_config.json", {"chat_template": listed})
    expected = {"": "DEFAULT", ".tool_use": "TOOL_USE", ".r_g": "R-G", "s": ["tool_use", "r_g"]}
    assert templates() == expected

    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("from a file")
    assert templates() == expected | {".tool_use": "from a file"}


def with_added(tokenizer, texts, first_id, special=False):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer["added_tokens"] += [
        {"id": first_id + n, "content": text, "special": special, **flags}
        for n, text in enumerate(texts)
    ]
    return tokenizer


def test_turn_markers_become_control_tokens_and_an_answers_markers_do_not(folder, tokenizer):
    turns = [
        "<\uff5cAssistant\uff5c>",
        "<\uff5cUser\uff5c>",
        "<|user|>",
        "<start_of_turn>",
        "[INST]",
    ]
    others = ["<think>", "</think>", "<tool_call>", "<\uff5ctool▁sep\uff5c>", "<|START_THINKING|>"]
    tiny.write_json(folder / "tokenizer.json", with_added(tokenizer, turns + others, 2000))
    types = gguf.GGUFReader(pull(str(folder))).fields["tokenizer.ggml.token_type"].contents()
    assert types[2000:2010] == [gguf.TokenType.CONTROL] * 5 + [gguf.TokenType.USER_DEFINED] * 5


def test_a_tokenizer_that_composes_accents_as_qwens_does_is_converted(folder, tokenizer):
    tiny.write_json(folder / "tokenizer.json", tokenizer | {"normalizer": {"type": "NFC"}})
    path = pull(str(folder))
    assert converted_ids(path) == own_ids(folder)
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.normalizer.nfc"].contents() is True


def test_gemmas_runs_of_spaces_are_printed_as_spaces_and_its_image_token_is_dropped(tmp_path):
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer["normalizer"] = tokenizer["normalizer"]["normalizers"][1]
    vocab = tokenizer["model"]["vocab"]
    with_added(tokenizer, ["▁▁"], vocab["▁▁"])
    with_added(tokenizer, ["<image_soft_token>"], len(vocab), special=True)
    folder = tiny.write_checkpoint(
        tmp_path / "tiny", tokenizer, vocab_size=len(vocab), bos_token_id=1
    )
    settings = {"added_tokens_decoder": {len(vocab): {"content": "<image_soft_token>"}}}
    tiny.write_json(folder / "tokenizer_config.json", settings)
    path = pull(str(folder))
    assert converted_ids(path) == own_ids(folder)
    with Model(path, load="vocabulary") as model:
        assert model.vocabulary().piece(vocab["▁▁"]) == b"  "
