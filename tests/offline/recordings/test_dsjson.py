import json

import pytest

from bandit_worker import BanditError, Config, evaluate
from bandit_worker.offline.recordings.importers.dsjson import import_dsjson
from tests.support.recordings import joined_rows

SAMPLE_ARMS = ("TAction.a1=f1", "TAction.a2=f2")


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


def test_the_public_online_sample_keeps_its_choices_and_rewards(shared, tmp_path):
    text = (shared / "data/dsjson/average_reward_100_interactions.json").read_text()
    result, config = imported(tmp_path, text)
    rows = joined_rows(config, tmp_path / "out").select("impression_id", "arm", "reward", "propensity")
    assert set(rows.rows()) == {
        (each["EventId"], SAMPLE_ARMS[each["_labelIndex"]], -each["_label_cost"], each["p"][0])
        for each in map(json.loads, text.splitlines())
    }
    assert (result.impressions, result.notes) == (100, [])


def test_the_public_apprentice_sample_rewards_the_arm_that_was_shown(shared, tmp_path):
    text = (shared / "data/dsjson/cb_deferred_actions_w_activations_and_apprentice_10.json").read_text()
    result, config = imported(tmp_path, text)
    rows = joined_rows(config, tmp_path / "out").select("impression_id", "arm", "reward", "propensity")
    assert set(rows.rows()) == {
        (each["EventId"], SAMPLE_ARMS[0], -each["_original_label_cost"], 1)
        for each in map(json.loads, text.splitlines())
    }
    assert result.notes[-1].startswith("7 decisions are in apprentice mode")


def apprentice(name, chose_first, reward):
    choice = {"_labelIndex": 0, "a": [1, 2]} if chose_first else {}
    return decision(name, reward=int(chose_first), _original_label_cost=-reward, **choice)


def test_lines_that_fit_both_modes_take_their_neighbours(tmp_path):
    lines = [
        *(apprentice("a", False, 0), apprentice("b", True, 1), apprentice("c", False, 1)),
        apprentice("d", False, 0),
        *(decision("e", reward=1, _original_label_cost=-1), decision("f", _original_label_cost=0)),
    ]
    _, config = imported(tmp_path, *lines)
    assert joined_rows(config, tmp_path / "out").select("arm", "reward", "propensity").rows() == [
        *(("x", reward, 1) for reward in (0, 1, 1, 0)),
        *(("y", reward, 0.8) for reward in (1, 0)),
    ]


def test_an_apprentice_log_values_its_baseline_and_judges_no_other_policy(tmp_path):
    _, config = imported(tmp_path, *(apprentice(str(n), n % 3 == 0, int(n % 4 == 0)) for n in range(1000)))
    result = evaluate(tmp_path / "out", ["arm:x", "arm:y", "random"], config=config)
    baseline, *others = result.candidates
    assert result.logged.value == baseline.estimates["ipw"].value == 0.25
    for other in others:
        assert (other.verdict, other.difference.interval, other.untried_arms) == ("cannot tell", None, ["y"])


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


def test_the_shown_action_brings_its_features(tmp_path):
    actions = [{"_tag": "x", "item": {"price": 1}}, {"_tag": "y", "item": {"price": 2, "brand": "b"}}]
    _, config = imported(tmp_path, decision("a", c={"_multi": actions}))
    assert config.experiments["dsjson"].arm_features == {"item.brand": "category", "item.price": "number"}
    rows = joined_rows(config, tmp_path / "out")
    assert rows.select("arm", "arm_features.item.brand", "arm_features.item.price").rows() == [("y", "b", 2)]


def test_a_sampled_line_weighs_ten_and_is_corrected_once(tmp_path):
    _, config = imported(tmp_path, decision("a", reward=1, pdrop=0.9, _label_probability=0.08), decision("b"))
    result = evaluate(tmp_path / "out", ["arm:y"], config=config)
    assert result.logged.value == pytest.approx(10 / 11)
    assert result.candidates[0].estimates["ipw"].value == pytest.approx(10 / 0.8 / 11)


def test_another_kind_of_file_is_refused_and_leaves_nothing(tmp_path):
    with pytest.raises(BanditError, match="no decision in DSJSON"):
        imported(tmp_path, "a,b", "1,2")
    assert [path.name for path in tmp_path.iterdir()] == ["log.json"]
