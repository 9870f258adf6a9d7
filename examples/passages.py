"""The samples of the fine-tuning examples: a text file's paragraphs."""

import re
import sys
from pathlib import Path
from typing import Any

Samples = list[dict[str, list[int]]]


def read_passages(path: str, tokenizer: Any, most_tokens: int) -> tuple[Samples, Samples]:
    """Those to train on, and every eighth to evaluate on."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")
    if "\0" in text:
        sys.exit(f"{path} is not UTF-8 text; it has NUL characters, as UTF-16 does")
    paragraphs = [" ".join(one.split()) for one in re.split(r"\n\s*\n", text)]
    rows = (tokenizer(one, truncation=True, max_length=most_tokens)["input_ids"] for one in paragraphs)
    samples = [{"input_ids": row} for row in rows if len(row) > 1]
    if len(samples) < 8:
        sys.exit(f"{path} has {len(samples)} paragraphs, and needs at least 8 with empty lines between them")
    return [one for at, one in enumerate(samples) if at % 8 != 7], samples[7::8]
