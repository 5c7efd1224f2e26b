"""Quantize a checkpoint with llm-compressor, which needs an environment of its own.

usage: run_llm_compressor.py FOLDER SCHEME OUT
"""

import shutil
import sys
from pathlib import Path

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from peers import load_transformers

# These layers stay unquantized: the LM head, the vision encoder, and the small gates of Qwen's linear attention.
IGNORE = ["lm_head", "re:.*visual.*", "re:.*vision.*", "re:.*in_proj_[ab]$"]

if __name__ == "__main__":
    source = Path(sys.argv[1])
    scheme = sys.argv[2]
    out = Path(sys.argv[3])
    model = load_transformers(source)
    oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=IGNORE))
    model.save_pretrained(out)
    shutil.copy(source / "tokenizer.json", out)
