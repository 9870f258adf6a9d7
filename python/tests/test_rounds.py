"""A place has the rounds of the statements around its call, however Python has compiled them."""

import random
import re
import sys
import types
import warnings
from contextlib import nullcontext

import pytest

from reknit._round.places import Places

HEADS = {
    "try": ["try:", None, "except KeyError:", None],
    "handler": ["try:", "    fail()", "except KeyError as error:", None, "else:", None],
    "finally": ["try:", None, "finally:", None],
    "with": ["with nullcontext():", None],
    "if": ["if coin():", None],
}


def block(choose, depth, variables, in_loop):
    """Lines that call `here` with the `for` variables around them. `None` stands for a nested block."""
    lines = []
    for _ in range(choose.randint(1, 2)):
        kind = choose.choice(["call", "exit", *(["call", "shadow", "for", "for", "while", *HEADS] * (depth < 4))])
        inner, variable = variables, choose.choice(["v", "self.v"]) + str(depth)
        if kind == "for":
            inner, form = [*variables, variable], [f"for {variable} in range(2):", None]
        elif kind == "while":
            form = [f"w{depth} = 0", f"while w{depth} < 2:", f"    w{depth} += 1", None]
        elif kind == "shadow":
            form = [f"[v{depth - 1} for v{depth - 1} in 'ab']".replace("-", "")]
        elif kind == "exit":
            form = [choose.choice(["if coin(): ", ""]) + (choose.choice(["break", "continue"]) if in_loop else "pass")]
        else:
            form = HEADS.get(kind, [f"here([{', '.join(f'({name!r}, {name})' for name in variables)}])"])
        for number, line in enumerate(form):
            may_exit = kind in ("for", "while") or (in_loop and form[number - 1] != "finally:")
            lines += [line] if line else ["    " + one for one in block(choose, depth + 1, inner, may_exit)]
    return lines


def run(lines, **names):
    """Runs `lines` as a function, and returns each of its calls of `here`: the site's name, and the arguments."""
    calls, places = [], []

    def here(*arguments):
        calls.append((places[0].site(sys._getframe(1), "here", warns=True).name, *arguments))

    names |= {"here": here, "join": lambda: places.append(Places()), "self": types.SimpleNamespace()}
    exec("\n    ".join(["def main():", "join()", *lines]) + "\nmain()", names)
    return calls


@pytest.mark.filterwarnings("ignore:a round of")
def test_every_for_statement_of_a_random_function_gives_its_round():
    rounds = 0
    for seed in range(1500):
        choose = random.Random(seed)
        lines, coin = block(choose, 0, [], False), lambda choose=choose: choose.random() < 0.4
        for name, expected in run(lines, coin=coin, fail=lambda coin=coin: coin() or {}[0], nullcontext=nullcontext):
            found = [(variable, int(value)) for variable, value in re.findall(r"for (\S+)=(\d):", name)]
            assert found == expected, "\n".join(lines)
            rounds += len(found)
    assert rounds > 2000


INNER = ["    for epoch in range(2):", "        here()", "        if epoch > 5: return"]


@pytest.mark.parametrize(
    ("lines", "outer"),
    [
        (["for stage in 0, 1:", "    stage += 1", *INNER], ["for stage=1", "for stage=2"]),
        (["for stage in 0, 1:", *INNER, "    stage = None"], ["for stage=0", "for stage=1"]),
        (["global stage", "for stage in 0, 1:", *INNER], ["for stage=0", "for stage=1"]),
        (["for _, stage in (0, 5), (0, 6):", "    _ = 1", *INNER], ["for stage=5", "for stage=6"]),
        (["for path in 'a/x', 'b/x':", *INNER], ["for path='x'", "for path='x'#1"]),
        (["import pathlib", "for path in map(pathlib.Path, 'ab'):", *INNER], ["for path='a'", "for path='b'"]),
        (["stage = 0", "while stage < 2:", *INNER, "    stage += 1"], ["while stage=0", "while stage=1"]),
    ],
)
def test_an_outer_round_is_told_apart(lines, outer):
    assert [name.partition(":")[0] for (name,) in run(lines)] == [outer[0], outer[0], outer[1], outer[1]]


def test_a_while_around_another_is_told_apart_by_its_counter():
    lines = [
        "stage = 0",
        "while stage < 2:",
        "    while True:",
        "        here()",
        "        if coin(): break",
        "    stage += 1",
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run(lines, coin=lambda: True) == [("while stage=0: here#0",), ("while stage=1: here#0",)]


@pytest.mark.parametrize("head", [["for {}[0] in 0, 1:"], ["for stage in 0, 1:", "    stage = 7"]])
def test_a_round_that_cannot_be_read_gets_a_warning_if_visits_cannot_count_it(head):
    with pytest.warns(UserWarning, match="a round of `for` can"):
        run([*head, *INNER])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(run([*head, *INNER[:-1]])) == 4
