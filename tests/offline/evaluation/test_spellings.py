import numpy as np
import polars as pl
import pytest

from bandit_worker.decision.encoding import Encoder
from bandit_worker.messages.model import CategoryFeature
from bandit_worker.offline.evaluation.features import feature_values
from bandit_worker.offline.recordings.arm_table import for_arms, read_arm_features


@pytest.mark.parametrize("values", [["de", " DE", "us", None], [True, False], [1.0, 2.5, np.nan], [None]])
def test_a_column_gives_the_categories_that_a_selector_finds(values):
    features = [CategoryFeature(name="c", categories=["de", "True", "1"])]
    served = [Encoder(features, intercept=False).values({"c": each})[0] for each in values]
    np.testing.assert_array_equal(feature_values(pl.DataFrame({"c": values}), len(values), features), served)


def test_arm_features_keep_dates_as_categories_and_pass_over_footnotes(tmp_path):
    (tmp_path / "item_context.csv").write_text(
        "added,arm,price\n25.03.2026,a,1.5\n4.3.2026,b,2\nTotal,,3.5\nDraft,,\n"
    )
    assert for_arms(read_arm_features(tmp_path), ["a", "b"]).rows() == [("25.03.2026", 1.5), ("4.3.2026", 2)]
