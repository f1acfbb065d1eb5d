"""The cost of a call: a two-layer, 256-wide MLP through its model.py, beside ONNX Runtime."""

from functools import partial

from alternation import THREADS, alternate, delivered_call, onnx_session

# isort: split
import numpy as np
import onnx
from tables import Table, in_scratch

import tilegauge

WIDTH, ROWS = 256, (4, 256)


def save_mlp(path, rows):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 17]>
        mlp (float[{rows},{WIDTH}] x) => (float[{rows},{WIDTH}] y) {{
            first = Gemm(x, w1, b1) hidden = Relu(first) y = Gemm(hidden, w2, b2)
        }}""")
    rng = np.random.default_rng(0)
    for name in ("w1", "b1", "w2", "b2"):
        values = rng.standard_normal((WIDTH, WIDTH) if name.startswith("w") else WIDTH, np.float32) / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)
    return path


def rows_at(count, offset_bytes):
    """Returns random rows that start so far past a multiple of 64 bytes. NumPy's large arrays start at 16."""
    room = np.random.default_rng(1).standard_normal(count * WIDTH + 16, np.float32)
    start = (offset_bytes - room.ctypes.data) % 64 // room.itemsize
    return room[start : start + count * WIDTH].reshape(count, WIDTH)


def measure(counts, scratch):
    is_open = len(counts) > 1
    model = save_mlp(scratch / "mlp.onnx", "rows" if is_open else counts[0])
    dims = {"rows": list(counts)} if is_open else {}
    (row,) = tilegauge.build(model, output=scratch, threads=THREADS, dims=dims).results
    session = onnx_session(model)
    for count in counts:
        for offset_bytes in (16, 0) if count == max(ROWS) else (16,):
            x = rows_at(count, offset_bytes)
            call, y = delivered_call(scratch / row["folder"], [x])
            peer = partial(session.run, None, {"x": x})
            np.testing.assert_allclose(y, peer()[0], atol=1e-4)
            times, ratios = alternate({"tuned": call, "peer": peer}, 0.02)
            what = f"{count} rows" + " of an open number" * is_open + ", aligned" * (not offset_bytes)
            yield [what, *(f"{1e6 * times[name]:.1f}" for name in ("tuned", "peer")), f"{1 / ratios['peer']:.2f}"]


PARTS = {f"rows_{count}": partial(in_scratch, measure, [count]) for count in ROWS}
PARTS["open"] = partial(in_scratch, measure, ROWS)
TABLES = {"calls": Table(["Input", "Ours, µs", "ONNX Runtime, µs", "Ours over its time"], PARTS)}
