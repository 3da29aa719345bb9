from types import SimpleNamespace as Fields

from warmlane_common.config.schema import Config
from warmlane_warmer.engines.warmer_state import WarmerState
from warmlane_warmer.storage.retention import Snapshot
from warmlane_warmer.storage.snapshot_file import layout_tag


def test_an_unloaded_models_snapshots_stay_useful_unlike_a_replaced_or_removed_ones():
    config = Config(models={name: {"source": "x/a"} for name in ("replaced", "unloaded")})
    models = "replaced", "unloaded", "removed"
    store = Fields(
        prefixes={("web", model, b""): Fields(id=model) for model in models},
        snapshots=[Snapshot(model, f"{model} layout", "", 1, 0) for model in models],
    )
    engine = Fields(model="replaced", status=Fields(layout="new"))
    state = WarmerState(config, True, store, routers=None, connections={"engine": engine})
    assert state.useful_layout_tags() == {layout_tag("new"), "unloaded layout"}
