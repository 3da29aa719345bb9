"""The half of `benchmarks.conversion` that needs PyTorch: FOLDER TEXT_FILE TOKENS OUTPUT_FILE."""

import sys
from pathlib import Path

import numpy as np
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

folder, text_file, tokens, output_file = sys.argv[1:]
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
ids = tokenizer.encode(Path(text_file).read_text())[: int(tokens)]
model, report = transformers.AutoModelForCausalLM.from_pretrained(
    folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
)
if any(report.values()):
    sys.exit(f"transformers did not load the checkpoint as it is: {report}")
with torch.inference_mode():
    np.savez(output_file, ids=ids, logits=model(torch.tensor([ids])).logits[0].numpy())
