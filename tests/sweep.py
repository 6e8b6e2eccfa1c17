"""Checks every decoder-only architecture that transformers has, and writes the table in docs/models.md.

python -m tests.sweep [MODEL_TYPE ...]
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from loaders.errors import LoadError, first_line
from tests.architectures import check_against_transformers
from tests.tiny import reference_model, save_tiny, tiny_config

PAGE, MARK = Path(__file__).parent.parent / "docs/models.md", "<!-- The rest is written by tests/sweep.py. -->"
# In the causal table, but encoders, halves of a pair of models, or made for sound.
NOT_DECODER_ONLY_TEXT = {
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    *("bert-generation", "xlnet", "trocr", "whisper", "musicgen", "musicgen_melody", "moss_transcribe_diarize"),
    *("gemma4_assistant", "gemma4_unified_assistant"),
}


@torch.no_grad()
def outcome(model_type):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            config = tiny_config(model_type)
            with torch.device("meta"):
                if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 1e8:
                    raise ValueError("our small config is not small")
            reference_model(save_tiny(folder, config))(input_ids=torch.full((1, 47), 9), use_cache=False)
        except Exception as error:
            return "not checked", f"no tiny model could be built: {first_line(error)[:90]}", traceback.format_exc(-3)
        try:
            parts = check_against_transformers(folder, tier="cpu-fp32", offload_folder=f"{folder}/cache", threads=1)
        except LoadError as error:
            return "refused", str(error).replace(folder, "the checkpoint")[:140], traceback.format_exc(-3)
        except Exception as error:
            return "WRONG", first_line(error), traceback.format_exc(-3)
    faster = () if parts.runner.name == "fused" else ("fused", "packed")
    reasons = [why for runner, why in parts.findings.passed_over.items() if runner in faster]
    return (
        parts.runner.name,
        reasons[-1][:90].partition(" come out")[0].replace("its logits", "the probe differs") if reasons else "",
        "",
    )


def main():
    types = sys.argv[1:] or [
        name
        for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if name not in NOT_DECODER_ONLY_TEXT and name in CONFIG_MAPPING
    ]
    torch.set_num_threads(1)
    rows, results = [], Counter()
    with multiprocessing.get_context("fork").Pool(os.cpu_count(), maxtasksperchild=8) as pool:
        for name, (result, why, details) in zip(types, pool.imap(outcome, types), strict=True):
            print(name, result, why, details if sys.argv[1:] else "", flush=True)
            rows.append(f"| `{name}` | {result} | {why.replace('|', '/')} |")
            results[result] += 1
    summary = f"Of {len(types)} types in transformers {transformers.__version__}: "
    summary += ", ".join(f"{count} {result}" for result, count in results.most_common())
    print(summary)
    if not sys.argv[1:]:
        table = ["| Type | Runner | Why no faster one, or why refused |", "|---|---|---|", *rows]
        PAGE.write_text("\n".join([PAGE.read_text().partition(MARK)[0] + MARK, "", f"{summary}.", "", *table, ""]))
    sys.exit(bool(results["WRONG"]))


if __name__ == "__main__":
    main()
