"""The command line, read from its help: one line for each thing that a script may rely on."""

import re

from harness import REKNIT, Command

_OPTION = re.compile(r" {2,6}(?:(-\w)(?:, )?)?(--[\w-]+)?( <[^ ]+)?(?: |$)")


def _section(text, title):
    """The entries under a heading, each on one line."""
    body = "".join(re.findall(rf"^{title}:\n((?: .*\n)+)", text, re.MULTILINE))
    return re.sub(r"\n {7,}", " ", body).splitlines()


def _facts(command, text):
    yield command
    usage = re.search(r"^Usage: (.*)", text, re.MULTILINE)[1]
    yield from (f"{command} requires {flag}" for flag in re.findall(r"(?<= )(--?\w[\w-]*)", usage))
    for number, entry in enumerate(_section(text, "Arguments"), 1):
        yield f"{command} takes argument {number}"
        if entry.lstrip().startswith("<"):
            yield f"{command} requires argument {number}"
    for entry in _section(text, "Options"):
        short, long, value = _OPTION.match(entry).groups()
        for flag in filter(None, (short, long)):
            yield f"{command} {flag}" + (" VALUE" if value else "")
        # A default before the variable is prose.
        if found := re.search(r"\[env: (\w+)=[^\]]*\](?: \[default: ([^\]]*)\])?", entry):
            yield f"{command} {long or short} reads {found[1]}"
            if found[2]:
                yield f"{command} {long or short} defaults to {found[2]}"


def describe():
    top = Command(*REKNIT, "-h").wait()
    names = [entry.split()[0] for entry in _section(top, "Commands")]
    helps = {f"reknit {name}": Command(*REKNIT, name, "-h") for name in names if name != "help"}
    texts = {"reknit": top} | {command: process.wait() for command, process in helps.items()}
    return {fact for command, text in texts.items() for fact in _facts(command, text)}


def breaks(pinned, present):
    """What is gone, and what an old command has come to require."""
    gone = {f"gone: {fact}" for fact in pinned - present if " requires " not in fact}
    required = {fact for fact in present - pinned if " requires " in fact and fact.split(" requires ")[0] in pinned}
    return sorted(gone | {f"new: {fact}" for fact in required})
