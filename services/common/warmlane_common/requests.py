"""The rules for a request's input, which hold for a live one and for one that is replayed."""

from warmlane.v1.inference_pb2 import GenerateRequest, Message, TokenizeRequest

MAX_REQUEST_BYTES = 2**20
MAX_MESSAGES = 1024
ROLES = ("system", "user", "assistant")


def add_system_prompt(request: GenerateRequest | TokenizeRequest, system_prompt: str) -> None:
    """Only to a chat that brings none of its own."""
    messages = request.messages
    if system_prompt and messages and all(message.role != "system" for message in messages):
        messages.insert(0, Message(role="system", content=system_prompt))
