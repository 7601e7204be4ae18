"""Arms that come with their features, and sets that are too long to list."""

import zlib
from base64 import b64decode
from types import MappingProxyType

import numpy as np
import pytest

from bandit_worker import Impression, Selector
from bandit_worker.core.errors import SelectionError
from bandit_worker.core.limits import MAX_CATALOGUE
from bandit_worker.decision.sketch import WINDOW, read_sketch
from tests.support.events import settled


@pytest.fixture(scope="module")
def selector():
    return Selector([settled({"a": (5, 30)}).policy("x")], seed=0)


def keys_of(arms):
    return sorted(zlib.crc32(arm.encode()) for arm in arms)


def test_an_impression_carries_a_copy_of_its_own_arms_features(selector):
    offered = {7: {"price": np.float32(1.5)}, True: MappingProxyType({"brand": "x"}), "bare": None}
    slate = selector.select_slate("x", 3, eligible=MappingProxyType(offered))
    offered[7]["price"] = 0
    assert {each.arm: each.arm_features for each in slate} == {
        "7": {"price": 1.5},
        "true": {"brand": "x"},
        "bare": None,
    }
    assert sorted(slate[0].eligible) == ["7", "bare", "true"]
    kept = selector.select("x", eligible=offered, unit="u", keep=7)
    assert (kept.kept, kept.arm_features) == (True, {"price": 0})


@pytest.mark.parametrize(
    ("eligible", "complaint"),
    [
        ({"a": {"tags": ["x"]}}, r"eligible\['a'\].tags must be a number"),
        ({"a": 0.5}, r"eligible\['a'\] must be a mapping"),
        (range(MAX_CATALOGUE + 1), "at most 200,000 arms"),
    ],
)
def test_arms_that_cannot_be_logged_are_refused(selector, eligible, complaint):
    with pytest.raises(SelectionError, match=complaint):
        selector.select("x", eligible=eligible)


@pytest.mark.parametrize(
    ("count", "name"),
    [(9, "한" * 80), (60, "sku-"), (240, "sku-"), (5000, "sku-")],
    ids=lambda each: str(each)[:4],
)
def test_an_impression_is_small_however_many_arms_were_eligible(selector, count, name):
    offered = {f"{name}{n}": {"brand": "some brand", "price": 19.99} for n in range(count)}
    for shown in selector.select_slate("x", 3, {"country": "de", "age": 31}, offered, unit="u"):
        text = shown.model_dump_json(exclude_none=True)
        assert len(text.encode()) < 2000
        assert Impression.model_validate_json(text) == Impression(**shown.model_dump(exclude_none=True))
        if count == 60:
            assert (set(shown.eligible), shown.eligible_sketch) == (set(offered), None)
            continue
        size, digest, keys = shown.eligible_sketch.split(".")
        keys, circle = np.frombuffer(b64decode(keys), "<u4").tolist(), keys_of(offered)
        start = circle.index(keys[0])
        assert (shown.eligible, int(size)) == (None, count)
        assert int(digest, 16) == zlib.crc32(np.array(circle, "<u4").tobytes())
        assert keys == (circle * 2)[start : start + min(count, WINDOW)]
        assert keys_of([shown.arm])[0] in keys


def test_the_shown_arm_is_anywhere_in_its_window(selector):
    offered, places = [f"sku-{n}" for n in range(300)], []
    for _ in range(40):
        for shown in selector.select_slate("x", 60, eligible=offered):
            places.append(read_sketch(shown.eligible_sketch).keys.tolist().index(*keys_of([shown.arm])))
    assert (min(places), max(places)) == (0, WINDOW - 1)
    assert np.abs(np.bincount(np.array(places) // 40) - 400).max() < 4 * 20
