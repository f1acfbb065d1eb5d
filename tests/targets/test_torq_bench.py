import tilegauge


def test_the_simulator_verifies_and_is_named(cli, torq_python):
    outcome = cli("bench matmul --m 32 --n 64 --k 48 --dtype i8,f16 --target torq -o out.json --python", torq_python)
    good, bad = tilegauge.load("out.json").results
    assert (good["status"], good["simulated"], bad["status"]) == ("ok", True, "compile_failed")
    assert outcome.status == 1 and "Torq's simulator" in outcome.out and "torq-compile" in bad["reason"]


def test_refusals(cli):
    line = "matmul --m 32 --n 64 --k 48 --target torq"
    assert "give --python" in cli(f"bench {line}").err
    assert "nothing to tune" in cli(f"tune {line}").err
    assert "no closing quotation" in cli(f"bench {line} --python", "'python").err
