"""Makes one document of those that several codecs read from one chunk."""

from collections.abc import Sequence

import numpy as np

from bandit_worker.columns.kernel import Ints, Table, kernel
from bandit_worker.columns.tokens import LIST, TEXT, TOKEN, set_token
from bandit_worker.pipeline.ingest.document import ELEMENT, Document, Selection


def merge_documents(selection: Selection, parts: Sequence[tuple[Ints, Document]]) -> Document:
    """Each part comes with its records' places in the chunk. Lists' elements go one part after another."""
    text = np.concatenate([each.text for _, each in parts])
    text_starts = np.cumsum([0, *(len(each.text) for _, each in parts)]).tolist()
    firsts = {
        scope: np.cumsum([0, *(len(each.tables[scope]) for _, each in parts)]).tolist()
        for scope in selection.scopes
    }
    tables = {}
    for scope, columns in selection.scopes.items():
        tables[scope] = merged = np.empty((firsts[scope][-1], len(columns) + 1), TOKEN)
        inner = [firsts.get((*steps, ELEMENT)) for steps in columns]
        for number, (rows, document) in enumerate(parts):
            places = np.arange(*firsts[scope][number : number + 2]) if scope else rows
            list_starts = np.array([*(each[number] if each else 0 for each in inner), 0])
            tokens = np.ascontiguousarray(document.tables[scope])
            _move(tokens, text_starts[number], list_starts, merged, places)
    omits_zeros = np.zeros(firsts[()][-1], np.bool_)
    for rows, document in parts:
        omits_zeros[rows] = False if document.omits_zeros is None else document.omits_zeros
    return Document(tables, text, omits_zeros if omits_zeros.any() else None)


@kernel
def _move(tokens: Table, text_start: int, list_starts: Ints, merged: Table, places: Ints) -> None:
    for row in range(len(places)):
        for column in range(len(list_starts)):
            token, moved = tokens[row, column], merged[places[row], column]
            shift = text_start if token["kind"] == TEXT else list_starts[column] * (token["kind"] == LIST)
            set_token(moved, token["kind"], token["value"] + shift, token["size"])
