"""Lightning on workers that die, leave and join.

    trainer = lightning.Trainer(strategy=reknit.lightning.Strategy())

Start the script with `reknit run -n 4 -- train.py`. For the package `pytorch_lightning`, import that first.
"""

from reknit.lightning._strategy import Strategy

__all__ = ["Strategy"]
