import random
import uuid
from pathlib import Path

import pytest

from rollflow.config.schema import NightlyConfig
from rollflow.records import Outcome
from tasks.compare.verdict import Rival, judge
from tests.support.files import doubler, doubling_tasks, write, write_lines


@pytest.fixture
def nightly(rollflow, serve):
    draw = random.Random(0)

    def run(skill, *argv, status=0):
        endpoint.script = lambda request: doubler(request) if draw.random() < skill else "-1"
        return rollflow("nightly", "run.toml", "--json", *argv, status=status)

    run.endpoint = endpoint = serve(doubler)
    write_lines("t.jsonl", doubling_tasks(60))
    write("run.toml", f'env = ["t.jsonl"]\neval = {{ model = "m", base_url = "{endpoint.url}", concurrency = 1 }}')
    return run


def verdicts(finished):
    return [(row["against"], row["regressed"]) for row in finished.json["nightly"]["comparisons"]]


def test_a_fall_is_told_and_noise_is_not(nightly, rollflow, serve):
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    hook, block = serve(lambda _: "thanks"), uuid.uuid4().hex
    CustomWebhookNotificationBlock(name="hook", url=hook.url, json_data={"text": "{{body}}"}).save(block)
    notify = f'nightly.notify=["custom-webhook/{block}"]'

    assert verdicts(nightly(0.8, notify)) == []
    assert verdicts(nightly(0.8, notify, "--strict")) == [("previous", False)]
    assert (len(nightly.endpoint.requests), hook.requests) == (120, [])
    fallen = nightly(0.2, notify, "--strict", status=4)
    assert verdicts(fallen) == [("previous", True), ("baseline", True)]
    assert [request["text"].startswith("run regressed. t fell from") for request in hook.requests] == [True]
    assert "REGRESSED" in next(Path(fallen.json["run_dir"]).glob("artifacts/*compare.md")).read_text()
    shown = rollflow("runs", "show", fallen.json["run_id"]).out
    assert "Against the baseline run" in shown and "Night 3: run regressed. t fell from" in shown
    assert shown.count("fell from") == 1 and "99.5% interval" in shown and "reward ± std. error" in shown

    rollflow("runs", "gc", "--older-than", "0")
    assert verdicts(nightly(0.2)) == [("previous", False), ("baseline", True)]
    assert verdicts(nightly(0.2, f"nightly.baseline={fallen.json['run_id']}")) == [
        ("previous", False),
        ("baseline", False),
    ]
    rescored = nightly(0.2, "run.evaluator=exact")
    assert (verdicts(rescored), "starts afresh" in rescored.err) == ([], True)


@pytest.mark.parametrize(
    ("override", "status", "message"),
    [
        ("nightly.baseline=no-such-run", 3, "No run, folder or file"),
        ('nightly.notify=["team"]', 2, "TYPE/NAME"),
        ('nightly.notify=["slack-webhook/absent"]', 3, "slack-webhook/absent"),
    ],
)
def test_a_wrong_name_is_found_before_the_first_rollout(nightly, override, status, message):
    assert message in nightly(1, override, status=status).err
    assert nightly.endpoint.requests == []


def test_an_unchanged_model_raises_few_false_alarms_however_many_environments():
    draw = random.Random(0)

    def night(chances):
        return [Outcome(str(task), 0, float(draw.random() < chance)) for task, chance in enumerate(chances)]

    def alarms():
        envs = {str(env): [draw.random() for _ in range(40)] for env in range(4)}
        rivals = {env: Rival("run", env, night(chances), night(chances)) for env, chances in envs.items()}
        return any(row["regressed"] for row in judge({"previous": rivals}, NightlyConfig(confidence=0.8)))

    # Unshared, five comparisons at this level would alarm on about a third of nights.
    assert sum(alarms() for _ in range(60)) <= 0.1 * 60
