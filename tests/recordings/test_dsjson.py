import json

import pytest

from bandit_worker import BanditError, Config, evaluate
from bandit_worker.recordings.dsjson import import_dsjson
from tests.support.recordings import joined_rows


def decision(name, arms=("x", "y"), reward=0, **more):
    context = {"user": {"age": 30, "city": name}, "_multi": [{"_tag": arm} for arm in arms]}
    line = {
        "EventId": name,
        "_label_cost": -reward,
        "_labelIndex": 1,
        "a": [2, 1],
        "p": [0.8, 0.2],
        "c": context,
    }
    return json.dumps(line | more)


def imported(tmp_path, *lines):
    (tmp_path / "log.json").write_text("\n".join(lines))
    result = import_dsjson(tmp_path / "log.json", tmp_path / "out")
    return result, Config.load(tmp_path / "out/bandit.toml")


@pytest.mark.parametrize(
    "name", ["average_reward_100_interactions", "cb_deferred_actions_w_activations_and_apprentice_10"]
)
def test_the_public_samples_keep_their_observed_rewards(shared, tmp_path, name):
    text = (shared / f"data/dsjson/{name}.json").read_text()
    result, config = imported(tmp_path, text)
    lines = [each for each in map(json.loads, text.splitlines()) if not each.get("_skipLearn")]
    rows = joined_rows(config, tmp_path / "out")
    assert dict(rows.select("impression_id", "reward").rows()) == {
        each["EventId"]: -each["_original_label_cost"] for each in lines
    }
    assert (result.impressions, set(rows["arm"])) == (len(lines), {"TAction.a1=f1", "TAction.a2=f2"})


def test_arms_are_named_by_tag_and_other_lines_are_counted(tmp_path):
    others = [
        '{"RewardValue": 1, "EventId": "a"}',
        "garbage",
        "more",
        decision("c", _skipLearn=True),
        decision("a"),
    ]
    result, config = imported(tmp_path, decision("a"), decision("b", arms=("y", "x")), *others)
    rows = joined_rows(config, tmp_path / "out")
    assert rows.select("arm", "propensity", "context.user.city").rows() == [("y", 0.8, "a"), ("x", 0.8, "b")]
    assert config.experiments["dsjson"].features == {"user.age": "number", "user.city": ("a", "b")}
    assert result.notes == [
        "Left out 2, such as line 4: not JSON.",
        "Left out 1, such as line 3: a reward with no decision.",
        "Left out 1, such as line 6: never shown (_skipLearn).",
        "Left out 1, such as line 7: a repeat of an earlier EventId.",
    ]


def test_a_sampled_line_weighs_ten_and_is_corrected_once(tmp_path):
    _, config = imported(tmp_path, decision("a", reward=1, pdrop=0.9, _label_probability=0.08), decision("b"))
    result = evaluate(tmp_path / "out", ["arm:y"], config=config)
    assert result.logged.value == pytest.approx(10 / 11)
    assert result.candidates[0].estimates["ipw"].value == pytest.approx(10 / 0.8 / 11)


def test_another_kind_of_file_is_refused_and_leaves_nothing(tmp_path):
    with pytest.raises(BanditError, match="no decision in DSJSON"):
        imported(tmp_path, "a,b", "1,2")
    assert [path.name for path in tmp_path.iterdir()] == ["log.json"]
