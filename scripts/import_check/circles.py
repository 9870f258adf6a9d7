"""Finds import circles."""

from collections.abc import Iterator
from pathlib import Path

import networkx

from import_check.sources import Import, Problem


def find(imports: set[Import]) -> Iterator[Problem]:
    """Circles among the entries of each folder, where a subfolder counts as one entry.

    Every circle of files shows up as one of these, in the deepest folder that holds all of its files.
    """
    graph = networkx.DiGraph()
    for edge in sorted(imports):
        ends = _entries_of_common_folder(edge.file, edge.target)
        if not graph.has_edge(*ends):
            graph.add_edge(*ends, imports={})
        graph.edges[ends]["imports"].setdefault((edge.file, edge.target), edge)

    while circle := shortest_circle(graph):
        arrows = list(networkx.utils.pairwise(circle, cyclic=True))
        edges = [edge for arrow in arrows for edge in graph.edges[arrow]["imports"].values()]
        title = "import circle: " + " -> ".join(map(str, [*circle, circle[0]]))
        yield Problem("\n    ".join([title, *map(str, edges)]), tuple(edge.file for edge in edges))
        graph.remove_edges_from(arrows)


def shortest_circle(graph: networkx.DiGraph) -> list[Path]:
    """Empty if there is none."""
    parts = networkx.strongly_connected_components(graph)
    circles = [
        networkx.shortest_path(graph, target, source)
        for part in parts
        if len(part) > 1
        for source, target in graph.subgraph(part).edges
    ]
    return min(circles, key=lambda circle: (len(circle), circle), default=[])


def _entries_of_common_folder(source: Path, target: Path) -> tuple[Path, Path]:
    # The file `a.rs` and the folder `a` are one module, so it counts as a file inside that folder.
    chains = ([*reversed(file.parents), file.with_suffix(""), file] for file in (source, target))
    first, second = next(pair for pair in zip(*chains, strict=False) if pair[0] != pair[1])
    return first, second
