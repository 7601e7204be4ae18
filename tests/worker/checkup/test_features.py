"""What `check` says of discovered categories, arms' features and impressions that were not seen."""

from tests.support.traffic import START
from tests.worker.checkup.test_shapes import report


def shown(number, **fields):
    return {"impression_id": number, "arm": f"sku-{number % 50}", "timestamp": START + number} | fields


def test_it_tells_a_good_category_from_an_id_an_amount_and_a_misplaced_one():
    def event(n):
        context = {"country": ["DE", " de", "fr", ""][n % 4], "user": f"u{n}", "age": 20 + n % 40}
        about = {"brand": f"b{n % 5}", "title": f"Title {n % 50}", "text": "x" * 300}
        return shown(n, context=context, arm_features=about, item={"price": 3})

    features = dict.fromkeys(("country", "user", "age"), "category")
    arm_features = dict.fromkeys(("brand", "title", "text"), "category") | {"price": "number"}
    experiments = {
        "x": {"policy": "contextual", "features": features, "arm_features": arm_features},
        "y": {"arm_features": {"brand": "category"}},
    }
    text = report(
        {"experiments": experiments, "default_experiment": "x"}, impressions=list(map(event, range(400)))
    )
    for expected in (
        'arm_features.brand from arm_features.brand "b4"',
        "note The feature country of x is absent from 25.0% of 400 impressions.\n"
        ' It has 2 distinct value(s): "de", "fr".\n These count as absent: "".',
        "note Nearly every impression has its own user, as with an id",
        'note The values of age are numbers. If they are amounts and not codes, declare it "number".',
        "ok The feature arm_features.brand of x is absent from 0.0% of 400 impressions.\n It has 5 distinct",
        "note Nearly every arm has its own arm_features.title",
        "problem The feature arm_features.text of x is absent from 0.0% of 400 impressions, and is ignored "
        "in 100.0% for having over 256 characters.",
        'put features = { "arm_features.price" = "item.price" } in [fields.impression]',
        'note The policy of y, adaptive, reads no arm_features. Only policy = "contextual" does.',
    ):
        assert expected in text
    assert (text.count("Nearly every"), text.count("are numbers")) == (2, 1)


def test_it_finds_clicks_on_impressions_that_were_never_seen():
    served = [shown(n, seen=False) for n in range(100)]
    clicks = [{"impression_id": n, "timestamp": START + 500} for n in (1, 2, 3, 99)]
    text = report({}, impressions=served + [shown(n, seen=True) for n in range(40)], clicks=clicks)
    assert "ok 100 impressions have seen: false, and are skipped. 60 of them have not been sent again" in text
    assert "note 1 of 4 clicks are on impressions that were never marked as seen" in text
    assert "Of the last 40 impressions, 40 are valid" in text
    assert "hold no event" not in text
    text = report({}, impressions=served, clicks=clicks)
    assert "problem 100 impressions have seen: false" in text
    assert "no impressions to sample" not in text


def test_its_example_is_an_item_that_was_seen():
    fields = {"each": "items", "impression_id": "_item.id", "arm": "_item.id", "seen": "_item.seen"}
    items = [{"id": "hidden", "seen": False}, {"id": "in-view", "seen": True}]
    text = report({"fields": {"impression": fields}}, impressions=[{"items": items, "timestamp": START}])
    assert 'arm from _item.id "in-view"' in text
