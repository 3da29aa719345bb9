"""The embedding model of the tests, and its makers' own export to compare with."""

import functools

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
REFERENCE = "Xenova/all-MiniLM-L6-v2"


@functools.cache
def _reference():
    import onnxruntime
    import tokenizers
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(REFERENCE, "onnx/model.onnx"), options)
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(REFERENCE, "tokenizer.json"))
    return session, tokenizer.compile()


def reference_ids(text):
    return _reference()[1].encode(text, padding=None, truncation=None).ids


def reference_vector(ids):
    ids = np.array([ids])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    mean = _reference()[0].run(None, inputs)[0][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def rows(response):
    return np.array([embedding.values for embedding in response.embeddings])
