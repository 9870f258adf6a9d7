"""What earlier releases wrote and offered, and the code that finds it out. `__main__.py` says how to pin a release.

Each folder here is one release. A module describes whichever `reknit` is importable, so the same code pins a release
and examines the tree under test.
"""

from pathlib import Path

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/flags.txt"))


def pinned_lines(path):
    return set(path.read_text().splitlines())
