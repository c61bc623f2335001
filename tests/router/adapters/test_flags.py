"""What `--lora` means when servers share a store, and come and go."""

import pytest

from instep_core.errors import ConfigError, InvalidRequestError
from instep_router.adapters.names import declared_sources, registry_name
from instep_router.adapters.roster import Adapter, Roster
from instep_router.config import MAX_ADAPTERS, RouterConfig
from instep_router.registry.registry import Section


class Cluster:
    def __init__(self):
        self.roster = Roster(Section({}, {}))

    def launch(self, launch, **flags):
        for name, digest in flags.items():
            self._apply(self.roster.declaring(Adapter(name, digest, 1, 0, True), launch))

    def load(self, name, digest):
        self._apply(self.roster.loading(Adapter(name, digest, 1, 0, False), in_place=True))

    def unload(self, name):
        self._apply(self.roster.unloading(name))

    def leave_only(self, *launches):
        self._apply(self.roster.forgetting_ended(launches))

    def served(self):
        return {adapter.name: adapter.digest for adapter in self.roster.all()}

    def _apply(self, section):
        self.roster = Roster(section)
        assert set(section.blobs) == set(self.served().values())


def test_another_router_with_the_same_flags_undoes_no_call():
    cluster = Cluster()
    cluster.launch("first", a="a1", b="b1", c="c1")
    cluster.load("a", "a2")
    cluster.unload("b")
    cluster.launch("second", a="a1", b="b1", c="c1")
    cluster.leave_only("second")
    assert cluster.served() == {"a": "a2", "c": "c1"}


def test_a_rollout_changes_adds_and_then_drops_flags():
    cluster = Cluster()
    cluster.launch("old", a="a1", b="b1")
    cluster.load("loaded", "x")
    cluster.launch("new", a="a2", c="c1")
    assert cluster.served() == {"a": "a2", "b": "b1", "c": "c1", "loaded": "x"}
    cluster.leave_only("new")
    assert cluster.served() == {"a": "a2", "c": "c1", "loaded": "x"}


def test_a_rollback_brings_the_old_weights_back():
    cluster = Cluster()
    cluster.launch("old", a="a1")
    cluster.launch("new", a="a2")
    cluster.leave_only("old")
    assert "a" not in cluster.roster.declared_by("old")
    assert cluster.served() == {"a": "a2"}  # Until the old routers have read theirs again.
    cluster.launch("old", a="a1")
    assert cluster.served() == {"a": "a1"}


def test_another_base_under_the_same_name_has_adapters_of_its_own():
    def name(model):
        return registry_name(RouterConfig(model=model, served_model_name="chat"))

    first = name("/a/models--Qwen--Qwen3-8B/snapshots/01")
    assert first == name("/b/models--unsloth--Qwen3-8B-GGUF/snapshots/23/Qwen3-8B-Q4_K_M.gguf")
    assert first != name("/a/models--Qwen--Qwen3-8B-Base/snapshots/01")
    assert name("/models/monday") == name("/models/tuesday")


def test_the_number_of_adapters_is_bounded():
    rows = {f"a{n}": ["x", 1, 0, False] for n in range(MAX_ADAPTERS)}
    roster = Roster(Section({"adapters": rows}, {"x": 1}))
    roster.check_room("a0")
    with pytest.raises(InvalidRequestError, match=f"{MAX_ADAPTERS} adapters"):
        roster.check_room("more")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["./sql"], "expected NAME=SOURCE"),
        (["sql="], "expected NAME=SOURCE"),
        (["=./sql"], "name is ''"),
        (["a,b=./sql"], "name is 'a,b'"),
        (["base=./sql"], "that of a model"),
        (["sql=one", "sql=two"], "twice"),
    ],
)
def test_a_wrong_flag_is_named(values, message):
    with pytest.raises(ConfigError, match=f"--lora.*{message}"):
        declared_sources(RouterConfig(model="base", lora=tuple(values)))


def test_a_path_is_made_absolute_and_may_hold_an_equals_sign(tmp_path, monkeypatch):
    (tmp_path / "lr=1").mkdir()
    monkeypatch.chdir(tmp_path)
    config = RouterConfig(model="base", lora=("a=lr=1", "b=owner/name"))
    assert declared_sources(config) == {"a": str(tmp_path / "lr=1"), "b": "owner/name"}
