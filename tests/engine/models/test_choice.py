from pathlib import Path

import pytest

from warmlane_common.errors import UserError
from warmlane_engine.models.choice import choose
from warmlane_engine.models.shards import shards
from warmlane_engine.models.source import Repository, parse


@pytest.mark.parametrize(
    ("names", "quant", "expected"),
    [
        ("m-Q8_0.gguf m-Q4_0.gguf m-Q4_0_4_4.gguf m-Q4_K_M.gguf", None, "m-Q4_0.gguf"),
        ("m.Q2_K.gguf m.Q8_0.gguf m.Q4_K_M.gguf", None, "m.Q4_K_M.gguf"),
        ("model.gguf mmproj-Q4_0.gguf imatrix.gguf", None, "model.gguf"),
        ("m-bf16.gguf m-f16.gguf m-mmproj-f16.gguf", "F16", "m-f16.gguf"),
        ("m-fp16.gguf m-q8_0.gguf", "F16", "m-fp16.gguf"),
        ("m-Q6_K.gguf m-Q6_K_L.gguf", "Q6_K", "m-Q6_K.gguf"),
        ("m-UD-Q4_K_XL.gguf m-Q4_0.gguf", "Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("a-Q4_0.gguf b-Q4_0.gguf", "B-Q4_0", "b-Q4_0.gguf"),
        ("m-q4_0-00001-of-00002.gguf m-q4_0-00002-of-00002.gguf m-q4_0.gguf", None, "m-q4_0.gguf"),
        (
            "Q8_0/m-00002-of-00002.gguf Q8_0/m-00001-of-00002.gguf m-Q4_0.gguf",
            "Q8_0",
            "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf",
        ),
        ("model.safetensors m-Q8_0.gguf", "Q8_0", "m-Q8_0.gguf"),
        ("model.safetensors m-Q8_0.gguf", "F16", ""),
        ("eagle3-gpt-oss-20b-Q8_0.gguf gpt-oss-20b-mxfp4.gguf", None, "gpt-oss-20b-mxfp4.gguf"),
        ("MTP/mtp-m-Q4_0.gguf m-Q4_K_M.gguf", None, "m-Q4_K_M.gguf"),
        ("MTP/m-Q4_0.gguf m-Q4_0-MTP.gguf m-draft-Q4_0.gguf m-Q8_0.gguf", None, "m-Q8_0.gguf"),
        ("dflash-m-Q8_0.gguf dspark-m-Q8_0.gguf m-Q8_0.gguf", "Q8_0", "m-Q8_0.gguf"),
        ("mtp-m-Q4_0.gguf model.safetensors", None, ""),
        ("m-MTP-Q4_0.gguf m-MTP-Q8_0.gguf mtp-m-Q4_0.gguf", None, "m-MTP-Q4_0.gguf"),
        ("smtp-Q4_0.gguf m-Q8_0.gguf", None, "smtp-Q4_0.gguf"),
        ("m-MXFP4_MOE.gguf m-Q8_0.gguf m-F16.gguf", None, "m-MXFP4_MOE.gguf"),
        ("m-MXFP4_MOE.gguf m-Q4_0.gguf", "MXFP4", "m-MXFP4_MOE.gguf"),
        ("m-MXFP4_MOE.gguf m-Q4_0.gguf", "MXFP4_MOE", "m-MXFP4_MOE.gguf"),
    ],
)
def test_files_are_chosen_by_quantization(names, quant, expected):
    assert choose("a/b", names.split(), quant).gguf_files == list(map(Path, expected.split()))


@pytest.mark.parametrize(
    ("names", "quant", "words"),
    [
        ("m-Q8_0.gguf m-IQ2_XS.gguf mmproj-F16.gguf", "F16", "colon: IQ2_XS, Q8_0."),
        ("model.safetensors", "Q5_K_M", "colon: F16, Q4_0, Q4_K_M, Q8_0."),
        ("a-Q4_0.gguf b-Q4_0.gguf", None, "colon: a-Q4_0, b-Q4_0."),
        ("m-Q4_0-00001-of-00002.gguf", None, "lacks m-Q4_0-00002-of-00002.gguf"),
        ("eagle3-m-Q8_0.gguf m-mxfp4.gguf", "Q8_0", "colon: MXFP4."),
        ("eagle3-m-Q8_0.gguf", None, "has no GGUF model"),
        ("pytorch_model.bin config.json", None, "Use a GGUF repository"),
    ],
)
def test_when_there_is_no_one_choice_the_error_shows_the_way(names, quant, words):
    with pytest.raises(UserError) as caught:
        choose("a/b", names.split(), quant)
    assert words in str(caught.value)


def test_a_repository_may_name_a_revision_and_a_quantization():
    assert parse("a/b") == Repository("a/b", "main", None)
    assert parse("a/b.c@refs/pr/3:q4_k_m") == Repository("a/b.c", "refs/pr/3", "Q4_K_M")


def test_any_shard_leads_to_all_of_them():
    assert shards(Path("/m/a.gguf")) == [Path("/m/a.gguf")]
    assert shards(Path("/m/a-00002-of-00002.gguf")) == [
        Path("/m/a-00001-of-00002.gguf"),
        Path("/m/a-00002-of-00002.gguf"),
    ]
