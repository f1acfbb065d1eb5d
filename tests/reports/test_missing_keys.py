"""Result files that lack a value: either `load` names its key, or every format can be drawn."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
from kernels import sources

import tilegauge
from reports import made
from tilegauge.report.files import rendered
from tilegauge.report.page import section_of
from tilegauge.report.text import result_text

FORMATS = Path(__file__).parents[1] / "formats"
MATMUL = tilegauge.Matmul(m=8, n=8, k=8)


def places(record):
    """Gives each dictionary in a record with each of its keys; of a list, only those of the first item."""
    if isinstance(record, list) and record:
        yield from places(record[0])
    elif isinstance(record, dict):
        for key, value in list(record.items()):
            yield record, key
            yield from places(value)


def damaged(path):
    """Gives each key with a file in which it is absent, and with those in which it is null or empty."""
    whole = json.loads(Path(path).read_text())
    for record, key in places(whole):
        kept = record.pop(key)
        for damage in ({}, {key: None}, {key: type(kept)()}):
            record.update(damage)
            Path("damaged.json").write_text(json.dumps(whole))
            yield key, not damage
        record[key] = kept


def assert_refused_or_drawn(path):
    whole, drawn, chance = tilegauge.load(path), 0, random.Random(0)
    for key, is_absent in damaged(path):
        try:
            result = tilegauge.load("damaged.json")
        except tilegauge.TilegaugeError as error:
            assert "damaged.json is damaged" in str(error)
            assert not is_absent or key in str(error)
            continue
        drawn += bool(section_of(result).account.headline)
        # The other formats lay out the same account, and slowly.
        if is_absent or chance.random() < 0.1:
            assert result_text(result, 80) and rendered([("", result)], "markdown")
            rendered([("", result)], "csv")
        with suppress(tilegauge.TilegaugeError):
            tilegauge.compare(whole, result)
    assert drawn > 20


@pytest.mark.parametrize("path", sorted(FORMATS.glob("1/*.json")), ids=lambda path: path.stem)
def test_a_stored_result(path):
    assert_refused_or_drawn(path)


@pytest.mark.parametrize(
    ("row", "kind"), [(made.explained, "profile"), (made.encoder, "profile"), (made.tuned_with_rewrites, "tune")]
)
def test_a_result_with_rare_parts(row, kind):
    assert_refused_or_drawn(made.save("whole.json", [row()], kind))


FRESH = {
    "bench": lambda: tilegauge.bench(MATMUL, configs=2, peer=True),
    "tune": lambda: tilegauge.tune(MATMUL, budget="1h"),
    "untimed tune": lambda: tilegauge.tune(MATMUL, budget="0.001s"),
    "build": lambda: tilegauge.build("kernel.mlir", output="built"),
    "profile": lambda: tilegauge.profile("kernel.mlir", repeat=5),
    "compare": lambda: tilegauge.compare("kernel.mlir", "kernel.mlir", budget="0.1s"),
    "captures": lambda: tilegauge.compare(FORMATS / "1/capture.json", FORMATS / "1/capture.json"),
    "reduce": lambda: tilegauge.reduce("kernel.mlir", output="reduced", expected_outputs=["8x8xf32=7"], budget="1s"),
}


@pytest.mark.parametrize("verb", FRESH)
def test_a_fresh_result(verb, quick, short_search):
    sources.write("kernel.mlir", sources.matmul(8, 8, 8))
    Path("whole.json").write_text(FRESH[verb]().to_json())
    assert_refused_or_drawn("whole.json")


@pytest.mark.fast
@pytest.mark.parametrize(
    ("kind", "key"),
    [("bench", "status"), ("profile", "device"), ("check", "rules"), ("capture", "calls"), ("compare", "verdict")],
)
def test_a_row_without_a_key_that_it_always_has_is_damaged(cli, kind, key):
    whole = json.loads((FORMATS / f"1/{kind}.json").read_text())
    del whole["results"][0][key]
    Path("damaged.json").write_text(json.dumps(whole))
    outcome = cli("report damaged.json")
    assert outcome.status == 2 and f"damaged.json is damaged: Object missing required field `{key}`" in outcome.err
