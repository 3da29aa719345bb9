import json

from warmlane.v1.inference_pb2 import EmbedResponse, GenerateResponse
from warmlane_batch import records
from warmlane_batch.requests import Failure
from warmlane_common.files import Line

LINE = Line(3, 0, b"{}")


def test_version_1_stays_as_users_have_stored_it():
    record = records.record_of(LINE, "é", Failure("INVALID_FIELD", "no."))
    assert records.encode(record).decode() == (
        '{"version":1,"line":3,"line_digest":"44136fa355b3678a","id":"é",'
        '"error":{"reason":"INVALID_FIELD","message":"no."}}\n'
    )


def test_an_empty_answer_still_has_its_text():
    assert records.record_of(LINE, None, GenerateResponse())["response"]["text"] == ""


def test_vectors_are_stored_exactly():
    response = EmbedResponse(embeddings=[{"values": [0.1, -1 / 3, 1e-30]}], model="mini")
    stored = json.loads(records.encode(records.record_of(LINE, None, response)))
    assert EmbedResponse(**stored["response"]) == response
