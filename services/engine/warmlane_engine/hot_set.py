"""The part of each hot prefix that may leave the engine, and so reach a disk."""

from warmlane.internal.v1 import warming_pb2 as wire
from warmlane.v1.inference_pb2 import GenerateRequest, Message, TokenizeRequest
from warmlane_common.errors import RequestError
from warmlane_engine.intake import Intake
from warmlane_engine.scheduling.origins import Turn, common_length, shared_turns
from warmlane_engine.scheduling.prefixes import MIN_TOKENS, Prefix


class HotSet:
    """Of a chat, that is its system message alone: one person can ask three things of a letter."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._lengths: dict[int, int] = {}  # By a hash of the last listing's texts and tokens.

    async def describe(self, prefixes: list[Prefix]) -> list[wire.Prefix]:
        earlier, self._lengths = self._lengths, {}
        described = []
        for prefix in prefixes:
            turns, length = shared_turns(prefix.origins), len(prefix.tokens)
            if turns and not turns[0][0]:
                request = GenerateRequest(prompt=turns[0][1])
            elif turns and turns[0][0] == "system":
                request = GenerateRequest(messages=_opening(turns[0]))
                key = hash((turns[0], *prefix.tokens))
                length = earlier.get(key) or await self._opening_length(request, prefix.tokens)
                self._lengths[key] = length
            else:
                continue
            if length >= MIN_TOKENS:
                tenant, ids, heat = prefix.tenant, prefix.tokens[:length], prefix.heat
                described.append(
                    wire.Prefix(tenant=tenant, token_ids=ids, request=request, heat=heat)
                )
        return described

    async def _opening_length(self, request: GenerateRequest, tokens: list[int]) -> int:
        try:
            opening = await self._intake.tokenize(TokenizeRequest(messages=request.messages))
        except RequestError:
            return 0
        return common_length(opening, tokens)


def _opening(system: Turn) -> list[Message]:
    """Many templates insist on a user's turn."""
    return [Message(role="system", content=system[1]), Message(role="user")]
