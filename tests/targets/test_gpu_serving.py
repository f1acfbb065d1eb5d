"""A loaded model on a GPU."""

from tuning.test_serving import built, runs  # noqa: F401

import tilegauge


def test_a_gpus_model_says_that_it_must_be_loaded_after_the_fork(runs, built, lavapipe, cli):  # noqa: F811
    tilegauge.build(built / "net", target="vulkan", output="gpu")
    assert cli("check gpu --format json").rows[0]["status"] == "ok"
    runs("""
        in_child(lambda: right(load(folder="gpu/net")))
        network = load(folder="gpu/net")
        in_child(lambda: np.testing.assert_raises_regex(RuntimeError, "after the fork", right, network))
        right(network)
    """)
