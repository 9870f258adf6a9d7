"""Hugging Face's Trainer on workers that die, leave and join.

    from reknit.transformers import Trainer       # instead of: from transformers import Trainer

Start the script with `reknit run -n 4 -- train.py`. Import this before the script makes its `TrainingArguments`.
"""

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f"{missing}; run pip install 'reknit[transformers]'", name=missing.name) from None

from reknit.transformers._process import show_one_process
from reknit.transformers._trainer import Trainer, elastic

show_one_process()

__all__ = ["Trainer", "elastic"]
