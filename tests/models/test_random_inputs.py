"""Random inputs suit their use."""

import numpy as np
import pytest
from graphs import normal, save_onnx
from kernels import sources
from kernels.conftest import session  # noqa: F401

from tilegauge import Mlir

pytestmark = pytest.mark.fast


@pytest.fixture
def values(session):  # noqa: F811
    """Gives all that each input of a file holds, over its random cases."""

    def pooled(path):
        cases = [case for case in session.scenario(Mlir(path)).cases() if not case.edge]
        return [np.concatenate([x.ravel() for x in arrays]) for arrays in zip(*(c.inputs for c in cases), strict=True)]

    return pooled


def test_indices_span_their_table_and_other_integers_their_type(values):
    ids, shifted, bytes_, divisor, wide, floats = values(
        save_onnx(
            """g (int64[300] ids, int64[300] shifted, uint8[2000] bytes, int32[300] divisor,
                int32[300] wide, float[300] x)
                => (float[300,4] a, float[300,4] b, uint8[2000] c, int32[300] d, float[300] e) {
                a = Gather(table, ids)
                later = Add(shifted, forty)
                b = Gather(table, later)
                c = Add(bytes, bytes)
                d = Div(wide, divisor)
                e = Tanh(x)
            }""",
            table=normal(50, 4),
            forty=np.int64(40),
        )
    )
    assert set(ids) == set(range(50)) and set(shifted) == {0, 1} and set(bytes_) == set(range(256))
    assert divisor.min() >= 1 and wide.min() < -(2**29) and wide.max() > 2**29 and ((wide > 10) & (wide < 100)).any()
    assert floats.min() < -100 and floats.max() > 100 and (np.abs(floats) < 1).mean() > 0.4


def test_what_bounds_a_loop_or_leads_to_an_index_stays_small(values):
    steps, position, free = values(
        sources.write(
            "loop.mlir",
            """func.func @main(%n: tensor<i32>, %at: tensor<f32>, %x: tensor<8xf32>) -> (tensor<8xf32>, tensor<f32>) {
              %count = tensor.extract %n[] : tensor<i32>
              %end = arith.index_cast %count : i32 to index
              %zero = arith.constant 0 : index
              %one = arith.constant 1 : index
              %y = scf.for %i = %zero to %end step %one iter_args(%h = %x) -> tensor<8xf32> {
                %t = math.tanh %h : tensor<8xf32>
                scf.yield %t : tensor<8xf32>
              }
              %real = tensor.extract %at[] : tensor<f32>
              %whole = arith.fptosi %real : f32 to i32
              %index = arith.index_cast %whole : i32 to index
              %picked = tensor.extract %x[%index] : tensor<8xf32>
              %z = tensor.from_elements %picked : tensor<f32>
              return %y, %z : tensor<8xf32>, tensor<f32>
            }""",
        )
    )
    assert set(steps) <= {0, 1} and np.abs(position).max() <= 1 < np.abs(free).max()
