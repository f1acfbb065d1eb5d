"""`--max-error`, from the cases to the delivered folder. The code is for plain AVX2, so any x86 host runs the same."""

import json
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from decoders import decoder_case, save_decoder
from graphs import exact_session, normal, onnx_answers, onnx_model

import tilegauge
from tilegauge.core.settings import Settings
from tilegauge.precision import search
from tilegauge.precision.error_budget import ErrorBudget
from tilegauge.precision.gauge import Errors, Gauge
from tilegauge.targets.plans import Plan
from tilegauge.tuning.budget import OutOfTime
from tilegauge.tuning.narrowing import Measurements
from tilegauge.tuning.session import open_session

WIDTH = 128
TARGET = {"arch": "x86-64-v3", "threads": 1}
# `touchy` reads a large offset that its weights cancel, so rounding its input costs far more than elsewhere.
NETWORK = """g (float[rows,128] x) => (float[rows,128] logits, float[rows,128] side, int64[rows,1] label) {
    [first] a = MatMul(x, w0)  b = Tanh(a)
    [second] c = MatMul(b, w1)  d = Tanh(c)
    [last] logits = MatMul(d, w2)
    shifted = Add(x, offset)
    [touchy] side = MatMul(shifted, w3)
    label = ArgMax<axis=1>(logits)
}"""


def network(path, scale=1.0):
    w = scale * normal(4, WIDTH, WIDTH) / np.float32(WIDTH**0.5)
    weights = {"w0": w[0], "w1": w[1], "w2": w[2], "w3": w[3] - w[3].mean(0)}
    Path(path).write_bytes(onnx_model(NETWORK, offset=np.float32(300), **weights).SerializeToString())
    return path


def samples(folder, count, seed=0):
    Path(folder).mkdir()
    rng = np.random.default_rng(seed)
    for number in range(count):
        np.savez(f"{folder}/{number}.npz", x=rng.standard_normal((48 + number, WIDTH), np.float32))
    return folder


def unseen_errors(folder, model, names=("logits", "side")):
    loaded, errors = tilegauge.load_model(folder), []
    for x in np.random.default_rng(9).standard_normal((8, 40, WIDTH), np.float32):
        ours, exact = loaded(x=x), dict(zip(("logits", "side"), onnx_answers(model, [x]), strict=False))
        errors.append(max(np.linalg.norm(ours[name] - exact[name]) / np.linalg.norm(exact[name]) for name in names))
    return np.array(errors)


def precisions(row):
    return {layer["name"]: layer["precision"] for layer in row["precisions"]}


def is_narrow(timing):
    return bool(timing.executable.folder) and "@layer_" in (timing.executable.folder / "rewrites.mlir").read_text()


@pytest.fixture(scope="module")
def built(tmp_path_factory, common_cache):
    """A folder that holds the model, its cases, and what `build` made of them within 2%."""
    home = tmp_path_factory.mktemp("built")
    model, cases = network(home / "net.onnx"), [samples(home / "samples", 12)]
    tilegauge.build(model, cases=cases, max_error="2%", output=home / "out", cache_dir=common_cache, **TARGET)
    return home


@pytest.fixture
def row(built):
    """Copies that folder's files here, and gives the row."""
    shutil.copytree(built, ".", dirs_exist_ok=True)
    return tilegauge.load("out").results[0]


def test_the_error_on_unseen_inputs_is_within_the_budget_and_the_sensitive_layer_keeps_its_precision(row):
    errors, chosen = unseen_errors("out/net", "net.onnx"), precisions(row)
    assert row["status"] == "ok" and not row["dropped_rules"] and chosen.keys() == {"first", "second", "last", "touchy"}
    assert 0.002 < errors.mean() <= 0.02 and errors.mean() == pytest.approx(row["mean_error"], rel=0.2)
    assert not chosen["touchy"].startswith("int8") and any(own.startswith("int8") for own in chosen.values())
    assert [build["error"] for build in row["frontier"] if build["delivered"]] == [row["mean_error"]]
    assert row["frontier"][0]["error"] == 0 and row["frontier"][-1]["error"] > 0.1
    logits, _ = row["agreements"]
    assert logits["name"] == "logits" and 0.9 < logits["same_top"] <= 1 and 0.999 < logits["cosine"] < 1
    far = tilegauge.load_model("out/net")(x=1e30 * normal(3, WIDTH))
    assert np.isfinite(far["logits"]).all() and np.isfinite(far["side"]).all()


def test_stock_iree_rebuilds_it_and_the_manifest_has_the_budget(row, stock_tools):
    spent = json.loads(Path("out/net/manifest.json").read_text())["error_budget"]
    assert (spent["max_error"], spent["error"], spent["precisions"]) == (0.02, row["mean_error"], precisions(row))
    before = unseen_errors("out/net", "net.onnx")
    command = ["iree-compile", "@flags.txt", "source.mlirbc", "-o", "again.vmfb"]
    subprocess.run(command, cwd="out/net", env=stock_tools, check=True)
    Path("out/net/again.vmfb").replace("out/net/tuned.vmfb")
    assert list(unseen_errors("out/net", "net.onnx")) == list(before)


def test_check_holds_the_folder_to_its_budget(row, cli):
    samples("others", 5, seed=1)
    passed = cli("check out --case others")
    assert passed.status == 0 and "ok. " in passed.out and "in the mean of 5 cases" in passed.out
    assert cli("check out --format json").rows[0]["status"] == "unverified"
    path = Path("out/net/manifest.json")
    manifest = json.loads(path.read_text())
    for share, recorded, reason in ((0.7, 0, "the mean error"), (0.3, 0, "over twice"), (0.7, 1, "its manifest")):
        manifest["error_budget"] |= {"max_error": share * row["mean_error"], "error": recorded * row["mean_error"]}
        path.write_text(json.dumps(manifest))
        failed = cli("check out --case others --format json")
        assert failed.status == 1 and reason in failed.rows[0]["reason"]


def test_other_verbs_allow_for_the_budget_and_new_weights_get_none_unasked(row, cli, quick):
    assert cli("profile out/net --case samples/0.npz --format json").rows[0]["status"] == "ok"
    assert cli("compare net.onnx out/net --case samples/0.npz --budget 0.1s --format json").rows[0]["status"] == "ok"
    (again,) = tilegauge.build("out/net", network("net2.onnx", 1.1), output="again", **TARGET).results
    assert "--max-error 2% and the cases" in again["note"] and "precisions" not in again
    assert unseen_errors("again/net2", "net2.onnx").max() < 1e-3  # `side` cancels much, even in f32


@pytest.mark.parametrize("count", [0, 3])
def test_too_few_cases_give_up_no_precision(cli, count):
    cases = f"--case {samples('few', count)} " * 4 if count else "--dim rows=40,48"
    outcome = cli(f"build {network('net.onnx')} {cases} --max-error 5% -o out --format json")
    assert (
        outcome.status == 0
        and f"at least 8 different cases of real inputs, and better 16; --case gave {count or 'none'}"
        in outcome.rows[0]["note"]
    )
    assert "at least 8" in " ".join(outcome.err.split()) and set(precisions(outcome.rows[0]).values()) == {"f32"}
    assert unseen_errors("out/net", "net.onnx", ["logits"]).max() < 1e-5


@pytest.mark.fast
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build net.onnx --max-error 2", "between 0 and 100%"),
        ("tune net.onnx --max-error 2% --precision bf16", "leave out --precision"),
        ("build net.onnx --max-error 2% --target vulkan", "is for a CPU"),
        ("tune matmul --m 4 --n 4 --k 4 --max-error 2%", "is for a model"),
    ],
)
def test_what_cannot_go_with_a_budget(cli, line, message):
    network("net.onnx")
    outcome = cli(line)
    assert outcome.status == 2 and message in " ".join(outcome.err.split())


def test_the_choice_steps_back_where_the_held_out_cases_are_worse_than_it_expected(row, monkeypatch):
    errors = Gauge.errors

    def flattering(gauge, executable, cases, switches=(), is_quick=False):
        found = errors(gauge, executable, cases, switches, is_quick)
        return Errors([error / 3 for error in found.by_budget], found.in_norm) if switches else found

    monkeypatch.setattr(Gauge, "errors", flattering)
    confirmed = []
    confirm = search.PrecisionSearch._confirm
    monkeypatch.setattr(
        search.PrecisionSearch, "_confirm", lambda *given: confirmed.append(confirm(*given)) or confirmed[-1]
    )
    budget = 0.7 * row["mean_error"]
    (row,) = tilegauge.build("net.onnx", cases=["samples"], max_error=budget, output="back", **TARGET).results
    assert np.mean(confirmed[0].by_budget) > budget >= unseen_errors("back/net", "net.onnx").mean()
    assert set(precisions(row).values()) != {"f32"}


def test_error_that_builds_up_over_calls_counts_and_a_layer_that_no_float_output_shows_keeps_its_precision():
    text = """g (float[16,128] x, float[16,128] h) => (float[16,128] next, int64[16,1] label) {
        [input] a = MatMul(x, w0)  [recurrent] b = MatMul(h, w1)  next = Add(a, b)
        [head] scores = MatMul(x, w2)  label = ArgMax<axis=1>(scores)
    }"""
    w = normal(3, WIDTH, WIDTH) / np.float32(WIDTH**0.5)
    Path("cell.onnx").write_bytes(onnx_model(text, w0=w[0], w1=w[1], w2=w[2, :, :96].copy()).SerializeToString())
    fresh, (*given, unseen) = np.zeros((16, WIDTH), np.float32), normal(9, 16, WIDTH)
    options = {"cases": [{"x": x, "h": fresh} for x in given], "feed_back": [(0, 1)], **TARGET}
    (row,) = tilegauge.build("cell.onnx", max_error="2%", output="out", **options).results
    assert precisions(row)["head"] == "f32" and precisions(row)["recurrent"] != "f32"
    loaded, ours, exact = tilegauge.load_model("out/cell"), fresh, fresh
    for _ in range(8):
        ours, exact = loaded(x=unseen, h=ours)["next"].copy(), unseen @ w[0] + exact @ w[1]
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    assert error <= 0.02 and error == pytest.approx(row["mean_error"], rel=0.2)


def test_precision_bf16_lists_its_layers_too():
    text = "g (float[48,128] x) => (float[48,128] y) { [only] y = MatMul(x, w) }"
    Path("one.onnx").write_bytes(onnx_model(text, w=normal(WIDTH, WIDTH)).SerializeToString())
    (row,) = tilegauge.build("one.onnx", precision="bf16", output="out", arch="znver4", threads=1).results
    assert row["precisions"] == [{"name": "only", "precision": "bf16"}]


def test_check_says_that_a_model_has_other_layers(row, cli):
    w = normal(WIDTH, WIDTH)
    model = onnx_model("g (float[rows,128] x) => (float[rows,128] y) { y = MatMul(x, w) }", w=w)
    Path("other.onnx").write_bytes(model.SerializeToString())
    failed = cli("check out/net other.onnx --format json")
    assert failed.status == 1 and "for other layers than this model's" in failed.rows[0]["reason"]


def test_a_function_of_the_users_stands_in_for_the_error(row):
    def of_logits(outputs, float_outputs):
        return 100 * np.linalg.norm(outputs["logits"] - float_outputs["logits"]) / np.linalg.norm(outputs["logits"])

    options = {"cases": ["samples"], "error_function": of_logits}
    (row,) = tilegauge.build("net.onnx", max_error=2, output="own", **options, **TARGET).results
    assert precisions(row)["touchy"].startswith("int") and unseen_errors("own/net", "net.onnx", ["side"]).min() > 0.1
    assert row["error_function"] == "of_logits" and unseen_errors("own/net", "net.onnx", ["logits"]).mean() <= 0.02
    assert tilegauge.check("own", **options).results[0]["status"] == "ok"


def test_with_little_time_tune_delivers_one_precision_throughout_and_measures_no_layer(row, ours_wins, monkeypatch):
    monkeypatch.setattr(search.PrecisionSearch, "_has_time_for", lambda *_: False)
    monkeypatch.delattr(search.PrecisionSearch, "_chosen")
    monkeypatch.setattr("tilegauge.tuning.deliver._is_clearly_faster", lambda ours, theirs: not is_narrow(theirs))
    # Bytes are tried first, and fail by `touchy`.
    (row,) = tilegauge.tune("net.onnx", cases=["samples"], max_error=0.3, budget="1h", output="short", **TARGET).results
    assert row["status"] == "ok" and set(precisions(row).values()) == {"int16"} and not row["dropped_rules"]
    assert len(row["frontier"]) == 2 and unseen_errors("short/net", "net.onnx").mean() <= 0.3


def test_tune_goes_by_measured_times_and_shows_the_frontier(row, cli, ours_wins, monkeypatch):
    """The times are replayed: only int16 is faster than floats."""

    def share(config):
        return {"": 1, "int16": 0.5}.get(config.precision, 2)

    def times_ns(measurements, plans):
        configs = (measurements.space.layer_configs(plan).values() for plan in plans)
        return [1000 * sum(map(share, own)) for own in configs], 5000

    rule_times_ns = Measurements.rule_times_ns
    monkeypatch.setattr("tilegauge.tuning.deliver._is_clearly_faster", lambda ours, theirs: not is_narrow(theirs))
    monkeypatch.setattr(Measurements, "times_ns", times_ns)
    monkeypatch.setattr(search, "_BUILDS_AHEAD", 1e9)  # as if the time were short
    monkeypatch.setattr(
        Measurements,
        "rule_times_ns",
        lambda measurements, plans: [
            {rule: 1000 * share(config) for rule, config in plan.choices if measured.get(rule)}
            for plan, measured in zip(plans, rule_times_ns(measurements, plans), strict=True)
        ],
    )
    flags = "--max-error 5% --arch x86-64-v3 -j 1 --budget 1h -o tuned -o page.html"
    outcome = cli(f"tune net.onnx --case samples {flags}")
    (row,) = tilegauge.load("tuned").results
    assert row["status"] == "ok" and set(precisions(row).values()) - {"f32"} == {"int16"} and len(row["cases"]) == 3
    assert all(build["median_ns"] for build in row["frontier"]) and row["frontier_peer_ns"] == 5000
    for shown in (outcome.out, Path("page.html").read_text()):
        assert all(
            text in shown for text in ("times as fast as in f32", "time against error", "ONNX Runtime", "touchy")
        )


@pytest.mark.parametrize("ending", [KeyboardInterrupt, OutOfTime])
def test_a_choice_that_is_cut_short_delivers_the_build_that_it_has_confirmed(row, ours_wins, monkeypatch, ending):
    def cut_short(*_):
        raise ending

    monkeypatch.setattr(search, "_BUILDS_AHEAD", 1e9)  # so that one is confirmed first
    monkeypatch.setattr(search.PrecisionSearch, "_chosen", cut_short)
    monkeypatch.setattr("tilegauge.tuning.deliver._is_clearly_faster", lambda ours, theirs: not is_narrow(theirs))
    with pytest.raises(KeyboardInterrupt) if ending is KeyboardInterrupt else nullcontext():
        tilegauge.tune("net.onnx", cases=["samples"], max_error=0.05, budget="1h", output="cut", **TARGET)
    (row,) = tilegauge.load("cut").results
    spent = json.loads(Path("cut/net/manifest.json").read_text())["error_budget"]
    assert set(spent["precisions"].values()) == {"int16"} and spent["error"] == row["mean_error"]
    assert 0.001 < unseen_errors("cut/net", "net.onnx").mean() <= 0.05


def test_a_stem_keeps_the_precision_that_a_flat_picture_needs_though_no_case_is_one():
    """Its filters see only the differences of pixels, and a norm makes those of a flat area as large as any."""
    text = """g (float[64,128] picture) => (float[64,768] y) {
        [stem] tokens = MatMul(picture, filters)  normed = LayerNormalization<epsilon=1e-9>(tokens, gain)
        [body] y = MatMul(normed, w)
    }"""
    filters = normal(WIDTH, WIDTH)
    weights = {"filters": filters - filters.mean(0), "gain": np.ones(WIDTH, np.float32), "w": normal(WIDTH, 768)}
    Path("vit.onnx").write_bytes(onnx_model(text, **weights).SerializeToString())
    *given, sky = normal(9, 64, WIDTH)
    sky[8:] = 1 + sky[8:] / 16
    cases = [{"picture": x} for x in given]
    (row,) = tilegauge.build("vit.onnx", cases=cases, max_error="4%", output="out", **TARGET).results
    (exact,) = onnx_answers("vit.onnx", [sky])
    assert precisions(row)["body"].startswith("int8") and not precisions(row)["stem"].startswith("int8")
    assert np.linalg.norm(tilegauge.load_model("out/vit")(picture=sky)["y"] - exact) < 0.04 * np.linalg.norm(exact)


def test_a_decoder_takes_steps_on_its_own_cache_with_the_float_models_tokens():
    calls = []

    def note(outputs, float_outputs):
        calls.append((outputs, float_outputs))
        return len(calls)

    problem = tilegauge.Mlir(save_decoder(), cases=[decoder_case(5, 0), decoder_case(1, 9)])
    with open_session(Settings(**TARGET)) as session:
        scenario = session.scenario(problem)
        space, gauge = session.space(scenario), Gauge(session, scenario, ErrorBudget(1, note))
        narrow = {rule: own.rewrites("int16").get("int16") for rule, own in space.rewrites.items()}
        binary = session.compile(space.build(Plan.of({rule: own.seeds()[0][1] for rule, own in narrow.items() if own})))
        errors = gauge.errors(binary, gauge.load(problem.cases, scenario.framework))
    keys = [ours["present_0_key"] for ours, _ in calls]
    assert [own.shape[2] for own in keys] == [5, 6, 7, 8, 10, 11, 12, 13] and errors.by_budget == [4, 8]
    assert (keys[3][:, :, :5] == keys[0]).all() and (keys[0] != calls[0][1]["present_0_key"]).any()
    assert max(errors.in_norm) < 0.01
    step = decoder_case(1, 5) | {"input_ids": calls[0][1]["logits"].argmax(-1)}
    step |= {f"past_key_values_0_{name}": calls[0][1][f"present_0_{name}"] for name in ("key", "value")}
    np.testing.assert_allclose(calls[1][1]["logits"], exact_session("decoder.onnx").run(None, step)[0], atol=1e-3)


def test_a_decoder_holds_its_budget_in_a_session():
    cases = [
        decoder_case(tokens, past) for tokens, past in [(1, 7), (1, 12), (1, 30), *((n, 0) for n in range(20, 25))]
    ]
    (row,) = tilegauge.build(save_decoder(), cases=cases, max_error="5%", output="out", **TARGET).results
    prompt = decoder_case(9, 0)
    exact = exact_session("decoder.onnx").run(None, prompt)[0]
    ours = tilegauge.load_model("out/decoder").session()(**dict(list(prompt.items())[:3]))["logits"]
    assert row["status"] == "ok" and 1e-5 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < 0.1
