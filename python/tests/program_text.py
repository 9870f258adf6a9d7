"""Seeded programs of loops, maps, `once`, saves, handlers, breaks and branches that depend on results.

Their state is one number, into which everything that they do is mixed. `tick` marks where a fault can strike.
"""

import random
from contextlib import contextmanager

PRELUDE = """
from contextlib import suppress
from types import SimpleNamespace

self = SimpleNamespace()

def mix(*values):
    state["w"] = zlib.crc32(repr((state["w"], values)).encode())
    tick("mix")

def chance(odds, salt):
    return zlib.crc32(repr((state["w"], salt)).encode()) % odds == 0

def score(samples):
    tick("map", samples)
    return zlib.crc32(repr((state["w"], samples, random.random())).encode())

def work(step):
    for samples in step:
        tick("batch", samples)
        step.add(x=zlib.crc32(repr((samples, random.random())).encode()))
    return step.commit()

def train(salt):
    for step in job.steps(6, 4, 2, epochs=1):
        if work(step):
            mix(salt, step.totals["x"])
"""


class Program:
    """One that `follows_docs` comes to each of its step loops without the results of earlier ones."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self.follows_docs = self._random.random() < 0.7
        self._lines, self._depth, self._variables, self._count = [], 0, [], 0
        if self.follows_docs:
            self._add("train(0)")
        self._block(self._random.randint(2, 4))
        if not any(call in line for line in self._lines for call in ("train(", "job.steps(", "job.map(")):
            self._call()
        self.text = PRELUDE + "\n".join(self._lines) + "\n"

    def _add(self, line):
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def _under(self, line):
        self._add(line)
        self._depth += 1
        yield
        self._depth -= 1

    def _salt(self):
        """It has the variables of the loops around it, so that a worker in the wrong round gets a wrong result."""
        self._count += 1
        return f"({', '.join([str(self._count), *self._variables])},)"

    def _maybe(self, odds):
        return self._random.random() < odds

    def _chance(self, odds=2):
        return f"chance({odds}, {self._salt()})"

    def _block(self, length):
        kinds = [self._loop, self._loop, self._call, self._map, self._map, self._change, self._save, self._once]
        kinds += [self._guarded] * (self._depth < 3)
        kinds += [self._rounds] * 3 * (len(self._variables) < 2) + [self._branch] * (not self.follows_docs)
        for _ in range(length):
            self._random.choice(kinds)()

    def _call(self):
        self._add(f"train({self._salt()})")

    def _change(self):
        self._add(f"mix({self._salt()})")

    def _save(self):
        self._add("job.save()")
        self._add("tick('saved')")

    def _once(self):
        self._add("job.once(lambda: tick('once'))")

    def _loop(self):
        name = f", name=str({self._salt()})" if self._maybe(0.2) else ""
        with self._under(f"for step in job.steps(6, 4, 2, epochs={self._random.randint(1, 3)}{name}):"):
            with self._under("if not work(step):"):
                self._add("continue")
            self._add(f"mix({self._salt()}, step.totals['x'])")
            if self._maybe(0.4):
                with self._under("if step.ends_epoch and (scores := job.map(3, score)) is not None:"):
                    self._add("mix(scores)")
            if self._maybe(0.4):
                with self._under(f"if {self._chance(3)}:"):
                    self._add("break")
            if self._maybe(0.3):
                with self._under(f"if {self._chance()}:"):
                    self._save()

    def _map(self):
        self._add("scores = job.map(3, score)")
        with self._under("if scores is not None:"):
            self._add(f"mix({self._salt()}, scores)")
        kind = self._random.randrange(6)
        if kind == 0:
            with self._under(f"if scores is not None and {self._chance()}:"):
                self._add("mix(job.map(2, score))")
        elif kind == 1:
            with self._under(f"if scores is not None and {self._chance()}:"):
                self._change()
                self._save()
        elif kind == 2:
            passes = self.follows_docs or self._maybe(0.3)
            with self._under(f"if scores is {'None or' if passes else 'not None and'} {self._chance()}:"):
                self._random.choice([self._loop, self._call])()
        elif kind in (3, 4) and self._variables:
            with self._under(f"if scores is not None and {self._chance()}:"):
                self._add("break")

    def _branch(self):
        with self._under(f"if {self._chance()}:"):
            self._block(1)

    def _guarded(self):
        """Code in a `with`, a `try` or a `finally`, or in a handler that every run comes to."""
        forms = [
            {"with suppress(KeyError):": None},
            {"try:": None, "except KeyError:": "pass"},
            {"try:": "state['missing']", "except KeyError:": None},
            {"try:": "pass", "finally:": None},
        ]
        for head, line in self._random.choice(forms).items():
            with self._under(head):
                self._add(line) if line else self._block(1)

    def _rounds(self):
        variable, count = f"round{self._count}_{self._depth}", self._random.randint(2, 3)
        self._count += 1
        heads = [f"for {variable} in range({count}):", f"for {variable} in {list('abc'[:count])}:"]
        heads += [f"for _{variable}, {variable} in enumerate({[[number] for number in range(count)]}):"]
        heads += [f"for self.{variable} in range({count}):"]
        is_while = not self.follows_docs and not self._variables and self._maybe(0.4)
        if is_while:
            self._add(f"{variable} = 0")
        head = f"while {variable} < {count}:" if is_while else self._random.choice(heads)
        with self._under(head):
            self._variables.append(f"self.{variable}" if "self." in head else variable)
            if is_while:
                self._add(f"{variable} += 1")
            self._block(self._random.randint(1, 3))
            self._variables.pop()
