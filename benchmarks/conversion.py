"""Compares the logits of a checkpoint's conversions with those of transformers at float32."""

import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.accuracy import divergence, log_probabilities
from warmlane_bench.prose import Prose
from warmlane_common.machine import usable_cores
from warmlane_engine.backend.model import Model
from warmlane_engine.input.tokenizer import Tokenizer
from warmlane_engine.models.pull import pull


def main(
    python: Annotated[Path, typer.Argument(help="A Python that has torch and transformers.")],
    folder: Annotated[Path, typer.Argument(help="The checkpoint.")],
    quants: Annotated[list[str] | None, typer.Argument(help="By default F16.")] = None,
    tokens: Annotated[int, typer.Option(min=1)] = 256,
) -> None:
    text = Prose().take(tokens)
    with tempfile.TemporaryDirectory() as work:
        text_file, output_file = Path(work, "text"), Path(work, "logits.npz")
        text_file.write_text(text)
        script = Path(__file__).with_name("transformers_logits.py")
        subprocess.run(
            [python, "-P", script, folder, text_file, str(tokens), output_file], check=True
        )
        with np.load(output_file) as output:
            ids, exact = output["ids"].tolist(), output["logits"].astype(np.float64)
    exact -= np.logaddexp.reduce(exact, axis=1, keepdims=True)

    for quant in quants or ["F16"]:
        path = pull(f"{folder}:{quant}")
        with Model(path, load="vocabulary") as model:
            has_same_ids = Tokenizer(model.vocabulary()).encode_raw(text)[:tokens] == ids
        ours = log_probabilities(path, ids, usable_cores())
        # Centred, because a constant added to a token's logits changes nothing.
        error = (ours - exact).std(axis=1).mean() / exact.std(axis=1).mean()
        print(
            f"{quant}: {'same' if has_same_ids else 'OTHER'} token ids, logits off by {error:.2%}, "
            f"KL divergence {divergence(exact, ours):.2g}, same top token at "
            f"{(ours.argmax(1) == exact.argmax(1)).sum()} of {len(ids)} positions",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
