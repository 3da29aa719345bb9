"""A score for an earlier answer."""

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.bodies import Fields


class FeedbackRequest(Fields):
    request_id: str
    score: float

    def request(self) -> api.FeedbackRequest:
        return api.FeedbackRequest(request_id=self.request_id, score=self.score)
