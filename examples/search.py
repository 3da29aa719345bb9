"""Answers a question from a handbook: embeds to find passages, reranks them, and then generates.

    python examples/search.py "When is the office open?" --address 127.0.0.1:50051 --api-key KEY

It names no models, so the router must serve one that embeds, one that reranks and one that chats.
"""

import argparse
import os

from warmlane.client import Client, WarmlaneError

HANDBOOK = [
    "The office is open from 8 in the morning to 6 in the evening on weekdays.",
    "Visitors sign in at the front desk of the office, and wear a badge.",
    "Every employee gets 28 days of paid holiday a year.",
    "Ask your manager two weeks before you take a holiday.",
    "Laptops are replaced every three years.",
    "Send receipts for travel to the finance team within 30 days.",
]


def nearest(client: Client, question: str, passages: list[str], count: int) -> list[str]:
    """Quick and rough. A real service would embed its passages once, and store the vectors."""
    asked, *vectors = (each.values for each in client.embed([question, *passages]).embeddings)
    similarities = [sum(a * b for a, b in zip(asked, vector, strict=True)) for vector in vectors]
    ranked = sorted(zip(similarities, passages, strict=True), reverse=True)
    return [passage for _, passage in ranked[:count]]


def answer(client: Client, question: str) -> None:
    candidates = nearest(client, question, HANDBOOK, count=4)
    (best,) = client.rerank(question, candidates, top_n=1).results
    source = candidates[best.index]
    print(f"Source ({best.score:.2f}): {source}")
    messages = [{"role": "user", "content": f"{source}\n\nAnswer in one sentence: {question}"}]
    for chunk in client.stream(messages=messages, max_new_tokens=32, temperature=0):
        print(chunk.text, end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers a question from a handbook.")
    parser.add_argument("question", nargs="?", default="How many days of holiday do I get?")
    parser.add_argument("--address", default=os.environ.get("WARMLANE_ADDRESS", "127.0.0.1:50051"))
    parser.add_argument("--api-key", default=os.environ.get("WARMLANE_API_KEY"))
    arguments = parser.parse_args()
    try:
        with Client(arguments.address, arguments.api_key) as client:
            answer(client, arguments.question)
    except WarmlaneError as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
