"""The part of each hot prefix that may leave the engine, and so reach a disk."""

from warmlane.internal.v1 import warming_pb2 as wire
from warmlane.v1.inference_pb2 import GenerateRequest, Message, TokenizeRequest, Tool
from warmlane_common.errors import RequestError
from warmlane_engine.bills import Bill
from warmlane_engine.cache.cache import MIN_HOT_TOKENS, Prefix
from warmlane_engine.data.origins import Turn, common_length, shared_tools, shared_turns
from warmlane_engine.input.prepare import Preparer


class HotSet:
    """Cuts a chat's prefix after its system message and tools, since the rest may be private."""

    def __init__(self, preparer: Preparer, bill: Bill) -> None:
        self._preparer = preparer
        self._bill = bill
        self._lengths: dict[str, dict[int, int]] = {}  # By adapter, and a hash of text and tokens.

    async def describe(self, prefixes: list[Prefix], adapter: str = "") -> list[wire.Prefix]:
        earlier = self._lengths.pop(adapter, {})
        lengths = self._lengths[adapter] = {}
        described = []
        for prefix in prefixes:
            turns, length = shared_turns(prefix.origins), len(prefix.tokens)
            system = [turn for turn in turns[:1] if turn[0] == "system"]
            tools = shared_tools(prefix.origins)
            if turns and not turns[0][0]:
                request = GenerateRequest(prompt=turns[0][1])
            elif system or tools:
                request = _opening(system, tools)
                key = hash((*system, *tools, *prefix.tokens))
                length = earlier.get(key) or await self._opening_length(request, prefix.tokens)
                lengths[key] = length
            else:
                continue
            if (length := prefix.savable_tokens(length)) >= MIN_HOT_TOKENS:
                tenant, ids, heat = prefix.key.tenant, prefix.tokens[:length], prefix.heat
                described.append(
                    wire.Prefix(tenant=tenant, token_ids=ids, request=request, heat=heat)
                )
        return described

    async def _opening_length(self, request: GenerateRequest, tokens: list[int]) -> int:
        chat = TokenizeRequest(messages=request.messages, tools=request.tools)
        try:
            opening = await self._bill.run(lambda: self._preparer.tokenize(chat), chat.ByteSize())
        except RequestError:
            return 0
        return common_length(opening, tokens)


def _opening(system: list[Turn], tools: tuple[bytes, ...]) -> GenerateRequest:
    """Many templates insist on a user's turn."""
    messages = [Message(role=role, content=text) for role, text in [*system, ("user", "")]]
    return GenerateRequest(messages=messages, tools=map(Tool.FromString, tools))
