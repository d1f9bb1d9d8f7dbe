"""`org/name` datasets, against a loopback stand-in for Harbor's hub."""

import pytest

from blocks.envs.catalog import catalog, open_source
from rollflow.config.source_id import parse_source_id
from rollflow.errors import Missing
from tests.support.agents import write_task
from tests.support.harbor_hub import HarborHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = HarborHub(max_rows=2)
    one, two = write_task(tmp_path / "one"), write_task(tmp_path / "two")
    hub.publish("acme/shell", {"acme/one": one}, "old", yanked_at="2026-01-01", yanked_reason="a test was wrong")
    hub.publish("acme/shell", {"acme/one": one, "acme/two": two, "other/two": two}, "latest")
    hub.publish("acme/secret", {"acme/one": one, "acme/hidden": None}, "latest")
    monkeypatch.setenv("HARBOR_SUPABASE_URL", hub.url)
    monkeypatch.setenv("ROLLFLOW_ENV_HUB_URL", f"{hub.url}/verifiers")  # Which has nothing.
    yield hub
    hub.close()


def opened(id):
    return open_source(parse_source_id(id, []), {}, [])


def test_a_dataset_is_installed_and_opened_by_its_name(cli, hub):
    with pytest.raises(Missing, match="rollflow env install acme/shell"):
        opened("acme/shell")
    found = cli("env", "install", "acme/shell", "--json").json
    assert (found["id"], found["tasks"], found["revision"]) == ("acme/shell@latest", 3, 2)
    assert [task.id for task in opened("acme/shell").tasks()] == ["acme_two", "one", "other_two"]
    assert "acme/shell@latest" in [entry["name"] for entry in catalog()]


@pytest.mark.parametrize(("ref", "version"), [("old", "old"), ("1", "1"), (f"sha256:{1:064x}", "1")])
def test_a_version_is_a_tag_a_revision_or_a_digest(cli, hub, ref, version):
    id = cli("env", "install", f"harbor:acme/shell@{ref}", "--json").json["id"]
    assert id == f"acme/shell@{version}" and not any("verifiers" in path for path in hub.requests)
    assert [task.id for task in opened(id).tasks()] == ["one"]
    assert opened(id).notices == [f"The publisher of {id} has withdrawn it: a test was wrong"]


def test_what_cannot_be_fetched_whole_is_not_installed(cli, hub):
    absent = cli("env", "install", "acme/absent", status=3).err
    assert "no public environment" in absent and "no public dataset acme/absent@latest" in absent
    assert "1 private task." in cli("env", "install", "acme/secret", status=3).err
    assert "Write org/name" in cli("env", "install", "harbor:shell", status=2).err
    hub.archives = dict.fromkeys(hub.archives, b"not an archive")
    assert "could not be unpacked" in cli("env", "install", "acme/shell", status=3).err
    hub.status = 503
    assert "write harbor:acme/shell" in cli("env", "install", "acme/shell", status=1).err
    assert "HTTP 503" in cli("env", "install", "harbor:acme/shell", status=1).err
    assert not [entry for entry in catalog() if "acme" in entry["name"]]
