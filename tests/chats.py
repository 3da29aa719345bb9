"""Requests that many tests send."""


def ask(text):
    return [{"role": "user", "content": text}]


CAPITAL = {
    "messages": ask("What is the capital of France?"),
    "temperature": 0,
    "max_new_tokens": 12,
}
COUNTING = {"prompt": "1, 2, 3, 4, 5, 6,", "temperature": 0}
ENDLESS = {"prompt": "Once upon a time", "ignore_eos": True}


def count_to(last):
    """A request whose answer the model is so sure of that batching cannot change it."""
    return COUNTING | {"max_new_tokens": len(counted(last))}  # It writes one character a token.


def counted(last):
    return "".join(f" {number}," for number in range(7, last + 1))


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)
