"""The import at the edges: rare options, sizes of 0 and 1, even and odd ones, extreme values, and refusals."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
from graphs import normal, onnx_model
from tuning.conftest import build, plans, session  # noqa: F401
from tuning.modules import outputs

from tilegauge import TilegaugeError
from tilegauge.frontends.onnx.prepare import prepared

RNG = np.random.default_rng(0)
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "back": -1, "back2": -2, "end": 2**63 - 1, "start": -(2**63)}
VECTORS = {name: np.int64([number]) for name, number in NUMBERS.items()}


class Imported:
    """A graph as stock IREE builds our import of it. Its outputs are the values whose names start with y."""

    def __init__(self, compiled, ports, nodes, constants, opset):
        names = dict.fromkeys(re.findall(r"\by\d*\b", nodes))
        constants = {name: value for name, value in (VECTORS | constants).items() if re.search(rf"\b{name}\b", nodes)}
        self.model = onnx_model(f"g ({ports}) => ({', '.join(names)}) {{ {nodes} }}", opset, **constants)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.peer = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
        for value, port in zip(self.model.graph.output, self.peer.get_outputs(), strict=True):
            code = onnx.TensorProto.DataType.Value(port.type.removeprefix("tensor(")[:-1].upper())
            value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, code, None))
        onnx.save(self.model, "model.onnx")
        sizes = {size for port in self.peer.get_inputs() for size in port.shape if isinstance(size, str)}
        self.path = compiled("model.onnx", {size: [8, 12] for size in sizes})

    def inputs(self, given):
        """`given` has the open sizes, and those inputs that are not to be normal floats."""
        ports = self.peer.get_inputs()
        made = {port.name: normal(*(given.get(size, size) for size in port.shape)) for port in ports}
        return {port.name: np.asarray(given.get(port.name, made[port.name])) for port in ports}

    def assert_agrees(self, within=1e-4, peer=None, **given):
        inputs = self.inputs(given)
        pairs = zip(outputs(self.path, inputs.values()), (peer or self.peer).run(None, inputs), strict=True)
        for port, (ours, theirs) in zip(self.model.graph.output, pairs, strict=True):
            assert ours.shape == theirs.shape, (port.name, given)
            ours, theirs = ours.view(theirs.dtype).astype(float), theirs.astype(float)
            np.testing.assert_allclose(ours, theirs, rtol=within, atol=within, err_msg=f"{port.name} at {given}")

    def assert_refuses(self, message, **given):
        with pytest.raises(ValueError, match=f"guard: [^;]*{message}"):
            outputs(self.path, self.inputs(given).values())


@pytest.fixture
def imported(plans, build):  # noqa: F811
    def compiled(path, dims):
        space = plans(path, dims=dims)
        return build(space, space.stock()[0]).path

    return lambda ports, nodes, opset=21, **constants: Imported(compiled, ports, nodes, constants, opset)


@pytest.mark.fast
def test_padding_follows_open_sizes_that_are_even_or_odd(imported):
    window = "kernel_shape=[3,2], strides=[2,3]"
    graph = imported(
        "float[n,2,h,w] x",
        f"""y1 = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)
        y2 = AveragePool<kernel_shape=[3,4], strides=[2,3], auto_pad="SAME_LOWER">(x)
        y3 = AveragePool<{window}, ceil_mode=1, pads=[1,1,1,1], count_include_pad=1>(x)
        y4 = MaxPool<{window}, pads=[0,1,2,0]>(x)  y5 = LpPool<{window}, ceil_mode=1, pads=[1,0,1,1]>(x)
        y6 = Conv<strides=[2,2], auto_pad="SAME_LOWER">(x, filters)  y7 = Conv<auto_pad="SAME_UPPER">(x, filters)
        y8 = ConvTranspose<strides=[2,3], auto_pad="SAME_UPPER">(x, filters)""",
        filters=normal(2, 2, 3, 4),
    )
    for n, h, w in ((1, 1, 1), (2, 6, 7), (1, 7, 6), (3, 8, 8)):
        graph.assert_agrees(n=n, h=h, w=w)


def test_rare_windows_of_fixed_size_in_an_open_batch(imported):
    graph = imported(
        "float[n,2,6,6] x",
        """y1 = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, pads=[1,1,1,1], count_include_pad=1>(x)
        y2 = AveragePool<kernel_shape=[2,2], dilations=[2,1], pads=[1,0,0,1]>(x)
        p = MaxPool<kernel_shape=[2,2], strides=[4,3], ceil_mode=1, pads=[0,0,1,1]>(x)  y3 = Neg(p)
        y4 = ConvTranspose<strides=[2,2], output_shape=[12,15]>(x, filters)
        y5 = ConvTranspose<pads=[3,0,1,2]>(x, filters)  y6 = Pad<mode="reflect">(x, pads)
        y7 = Conv<strides=[5,5], pads=[1,0,1,0]>(x, filters)  y8 = Conv<strides=[6,6], pads=[1,1,1,1]>(x, filters)
        y9 = AveragePool<kernel_shape=[4,8], strides=[6,3], pads=[1,1,1,2], count_include_pad=1>(x)""",
        filters=normal(2, 2, 3, 4),
        pads=np.int64([0, 0, 1, 2, 0, 0, 2, 1]),
    )
    for n in (1, 2):
        graph.assert_agrees(n=n)


def test_slices_keep_their_clamps(imported):
    graph = imported(
        "float[n,4] x",
        """y1 = Slice(x, back, end, zero)  y2 = Slice(x, one, back, zero)  y3 = Slice(x, back2, back, zero)
        y4 = Slice(x, back, start, zero, back2)  y5 = Slice(x, three, zero, zero, back)
        n = Shape<end=1>(x)  less = Sub(n, three)  y6 = Slice(x, less, end, zero)
        half = Div(less, two)  rest = Mod(less, two)  y7 = Concat<axis=0>(half, rest)
        row = Slice(x, zero, one, zero)  y8 = Sub(x, row)  pads = Concat<axis=0>(half, zero, three, zero)
        y9 = Pad(x, pads)  count = Squeeze(less)  y10 = Range(low, count, step)""",
        low=np.int64(2),
        step=np.int64(-2),
    )
    for n in (0, 1, 2, 3, 4, 9):
        graph.assert_agrees(n=n)


def test_pads_and_splits_of_an_open_axis(imported):
    graph = imported(
        "float[n,4] x",
        """y1 = Pad<mode="reflect">(x, pads)  y2 = Pad<mode="edge">(x, pads)  y3 = Pad<mode="wrap">(x, pads)
        y4, y5 = Split<num_outputs=2>(x)""",
        pads=np.int64([2, 0, 1, 1]),
    )
    for n in (3, 6):
        graph.assert_agrees(n=n)
    graph.assert_refuses(r"x.shape\[0\] must be at least 3", n=2)


def test_sizes_that_were_taken_for_equal_are_guarded(imported):
    """The sum's shape is all that is used of it, so nothing but the guard is left of the Add."""
    graph = imported(
        "float[n,4] x, float[m,4] other, float[n,1] column",
        """["odd; %name\\""] sum = Add(x, other)  shape = Shape(sum)  y = Expand(column, shape)""",
    )
    graph.assert_refuses('the node odd %name" \\(Add\\)', n=3, m=1)
    graph.assert_refuses("calls both sizes n", n=3, m=3, column=normal(2, 1))
    graph.assert_agrees(n=3, m=3)


def test_a_row_of_an_open_axis_is_broadcast_and_a_reshape_is_guarded(imported):
    graph = imported(
        "float[n,3] x",
        "row = Slice(x, two, three, zero)  y1 = Sub(x, row)  y2 = Reshape(x, pairs)",
        pairs=np.int64([-1, 2]),
    )
    graph.assert_refuses("", n=2)
    graph.assert_refuses("multiple of 2", n=5)
    for n in (0, 4, 8):
        graph.assert_agrees(n=n)


@pytest.mark.fast
def test_each_index_is_held_to_its_own_axis(imported):
    graph = imported(
        "float[n,4,2] x, int64[2,2] at, int64[2,2] to, int64[1,2,2] along",
        """y1 = GatherND(x, at)  y2 = ScatterND<reduction="add">(x, to, rows)
        y3 = ScatterElements<axis=1>(x, along, block)  y4 = GatherElements<axis=-2>(x, along)
        two_rows = Slice(x, zero, two, zero)  each = Slice(at, one, two, one)
        y5 = GatherND<batch_dims=1>(two_rows, each)""",
        rows=normal(2, 2),
        block=normal(1, 2, 2),
    )
    right = {"n": 3, "at": [[-3, 3], [2, -4]], "to": [[-1, -1], [2, 3]], "along": [[[-4, 3], [1, -2]]]}
    graph.assert_agrees(**right)
    for name, wrong in (("at", [[0, 4], [0, 0]]), ("to", [[1, -5], [0, 0]]), ("along", [[[2**32, 1], [2, 3]]])):
        graph.assert_refuses(f"{name}.*index lies outside", **right | {name: wrong})


def test_extreme_values_come_out_as_in_onnx_runtime(imported):
    graph = imported(
        "float[4,4] x",
        """y1 = Clip(x, low, high)  y2 = Clip(x, low)  y3 = Max(x, low)  t = Transpose(x)  y4 = Min(x, t)  y5 = Sign(x)
        y6 = Softplus(x)  y7 = LpNormalization(x)  y8 = LpNormalization<p=1, axis=0>(x)  y9 = ReduceLogSumExp(x, one)
        y10 = Gemm<alpha=0.5>(x, x)""",
        low=np.float32(-1),
        high=np.float32(6),
    )
    graph.assert_agrees(x=np.float32([[0, 0, 0, 0], [300, -300, 1, 0], [2, 200, 200, 0], [1, -2, 3, 0]]))
    graph.assert_agrees(x=np.float32([[1, np.nan, 2, 3], [1, 2, 3, 4], [5, 6, 7, np.inf], [1, 2, 3, 4]]))


def test_wide_unsigned_integers(imported):
    graph = imported(
        "float[n] x",
        """y1 = Cast<to=4>(x)  y2 = Cast<to=12>(x)  y3 = Cast<to=1>(y1)  y4 = Cast<to=7>(y1)  y5 = Cast<to=9>(y2)
        y6 = QuantizeLinear(x, scale, middle)  y7 = DequantizeLinear(y6, scale, middle)  y8 = Cast<to=13>(y2)""",
        scale=np.float32(2),
        middle=np.uint16(40_000),
    )
    graph.assert_agrees(n=5, x=np.float32([0, 1.9, 32_768, 40_001, 65_535]))


def test_a_grid_may_lie_outside_its_map(imported):
    forms = (
        'padding_mode="zeros"',
        'padding_mode="border", align_corners=1',
        'padding_mode="reflection"',
        'mode="nearest"',
    )
    nodes = " ".join(f"y{number} = GridSample<{form}>(x, grid)" for number, form in enumerate(forms))
    graph = imported("float[n,3,h,5] x, float[n,4,6,2] grid", nodes)
    for n, h, far in ((2, 4, 1.3), (1, 1, 10)):
        graph.assert_agrees(n=n, h=h, grid=RNG.uniform(-far, far, (n, 4, 6, 2)).astype(np.float32))


def test_attention_honours_its_windows_lengths_and_scores(imported):
    graph = imported(
        "float[2,2,n,8] q, float[2,2,m,8] k, float[2,2,3,8] past, int64[2] lengths",
        """y1, y2, y3 = Attention<is_causal=1, left_window_size=2>(q, k, k, , past, past)
        y4 = Attention<left_window_size=1, right_window_size=1, softmax_precision=1>(q, k, k)
        y5 = Attention<is_causal=1>(q, k, k, , , , lengths)
        y6, , , y7 = Attention<softcap=2.0, qk_matmul_output_mode=1>(q, k, k)
        y8, , , y9 = Attention<is_causal=1, qk_matmul_output_mode=3>(q, k, k)""",
        opset=25,
    )
    for n, m in ((4, 4), (2, 7), (6, 2)):
        graph.assert_agrees(n=n, m=m, lengths=[m, 1])
    graph.assert_refuses("lengths", n=2, m=2, lengths=[3, 1])


def test_a_mask_hides_the_keys_that_it_lacks_but_no_nan(imported):
    graph = imported("float[1,2,3,8] q, float[1,2,m,8] k, bool[3,n] mask", "y = Attention(q, k, k, mask)", opset=24)
    mask, keys = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]], bool), normal(1, 2, 4, 8)
    for width in (1, 3):  # ONNX Runtime takes no short mask
        graph.assert_agrees(
            peer=onnx.reference.ReferenceEvaluator(graph.model), m=4, n=width, mask=mask[:, :width].copy()
        )
    keys[0, 0, 1, 2] = np.nan
    graph.assert_agrees(m=4, n=4, mask=mask, k=keys)
    graph.assert_refuses("mask", m=3, n=4, mask=mask)


def test_the_scores_of_half_floats_do_not_overflow(imported):
    graph = imported("float16[1,2,4,64] q, float16[1,2,4,64] k", "y = Attention(q, k, q)", opset=23)
    graph.assert_agrees(2e-3, q=normal(1, 2, 4, 64, dtype=np.float16) + 40, k=np.full((1, 2, 4, 64), 40, np.float16))


def test_microsofts_attention_and_rotary_options(imported):
    graph = imported(
        "float[1,n,32] q, float[1,m,32] k, float[1,4,32] x, int32[1] last",
        """y1 = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k)
        y2, y3, y4 = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2, causal=0>(x, x, x, , , last, total)
        y5 = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=8>(x, one, waves, waves)""",
        total=np.int32(4),
        waves=normal(9, 8),
    )
    for n, m in ((3, 6), (5, 2), (4, 4)):
        graph.assert_agrees(n=n, m=m, last=np.int32([3]))
    graph.assert_refuses("last", n=2, m=2, last=np.int32([4]))


def test_an_id_or_a_position_is_never_counted_from_the_end(imported):
    graph = imported(
        "int32[1,n] ids, int64[1,n] positions, float[1,2,n,d] x",
        """y1, lengths = com.microsoft.EmbedLayerNormalization(ids, , table, table, , gain, gain)
        y2 = com.microsoft.RotaryEmbedding(x, positions, table, table)  y3 = Attention(x, x, x)""",
        opset=23,
        table=normal(5, 4),
        gain=normal(4),
    )
    right = {"n": 2, "d": 8, "ids": np.int32([[4, 0]]), "positions": [[0, 4]]}
    graph.assert_agrees(**right)
    graph.assert_refuses("ids", **right | {"ids": np.int32([[-1, 0]])})
    graph.assert_refuses("positions", **right | {"positions": [[0, -1]]})


@pytest.mark.parametrize("steps", ["2", "t"], ids=["fixed", "open"])
def test_recurrent_layers_honour_their_options(imported, steps):
    graph = imported(
        f"float[{steps},n,3] x, int32[n] lengths, float[2,n,2] first",
        """y1, y2, y3 = LSTM<hidden_size=2, direction="bidirectional", clip=0.8>(x, w, r, , lengths, first, first, p)
        all, y4 = LSTM<hidden_size=2, direction="bidirectional", input_forget=1>(x, w, r)
        y5 = GRU<hidden_size=2, direction="reverse", activations=["Sigmoid", "Relu"]>(x, w3, r3, , lengths)
        long = Cast<to=7>(lengths)  y6 = ReverseSequence(x, long)""",
        w=normal(2, 8, 3),
        r=normal(2, 8, 2),
        p=normal(2, 6),
        w3=normal(1, 6, 3),
        r3=normal(1, 6, 2),
    )
    graph.assert_agrees(t=5, n=3, lengths=np.int32([2, 0, 1]))
    graph.assert_agrees(t=2, n=1, lengths=np.int32([2]))
    graph.assert_agrees(t=0, n=1, lengths=np.int32([0]))
    graph.assert_refuses("lengths", t=2, n=1, lengths=np.int32([3]))


def test_quantized_ops_honour_their_layout_axis_and_scale(imported):
    graph = imported(
        "uint8[1,5,4,3] x",
        """y1 = com.microsoft.QLinearConv<channels_last=1, pads=[1,0,0,0]>(x, s, z, w, t, z, s, z)
        y2 = com.microsoft.QLinearGlobalAveragePool<channels_last=1>(x, s, z, s, z)
        y3 = com.microsoft.QLinearSoftmax<opset=11>(x, s, z, coarse, none)""",
        s=np.float32(0.05),
        t=np.float32(1 / 256),
        coarse=np.float32(1 / 20.99),
        z=np.uint8(128),
        none=np.uint8(0),
        w=RNG.integers(0, 256, (2, 3, 2, 2), np.uint8),
    )
    graph.assert_agrees(x=RNG.integers(0, 256, (1, 5, 4, 3), np.uint8))


def test_integer_products_and_pools_of_any_rank(imported):
    graph = imported(
        "uint8[n,2,h,5] x, uint8[1,2,5,5,4] volume",
        """y1 = ConvInteger<pads=[2,1,2,0], strides=[2,2]>(x, filters, point)  y2 = MatMulInteger(x, matrix, point)
        t = Transpose<perm=[0,1,3,2]>(x)  y3 = MatMulInteger(x, t, point)
        y4 = MaxPool<kernel_shape=[3,3,2], strides=[3,2,1], pads=[0,1,0,0,0,1]>(volume)
        y5 = MaxPool<kernel_shape=[3,3], strides=[3,3]>(x)""",
        filters=RNG.integers(0, 256, (3, 2, 3, 3), np.uint8),
        matrix=RNG.integers(0, 256, (5, 3), np.uint8),
        point=np.uint8(140),
    )
    x, volume = (RNG.integers(0, 256, shape, np.uint8) for shape in ((3, 2, 4, 5), (1, 2, 5, 5, 4)))
    graph.assert_agrees(n=3, h=4, x=x, volume=volume)
    graph.assert_refuses(r"x.shape\[2\] must be at least 3", n=3, h=2, x=x[:, :, :2].copy(), volume=volume)


def test_loops_and_branches_take_open_sizes(imported):
    """What a branch demands of sizes need not hold when the other one is taken."""
    graph = imported(
        "float[n,4] x, float[m,4] other, int64 count, bool go",
        """y1 = Loop<body = a (int64 i, bool on, float[?,4] h) => (bool still, float[?,4] grown) {
            still = Identity(on)  grown = Concat<axis=0>(h, other) }>(count, go, x)
        y2 = Loop<body = b (int64 j, bool on, float[?,4] h) => (bool again, float[?,4] sum) {
            again = Less(j, two)  step = Cast<to=1>(j)  sum = Add(h, step) }>(count, go, x)
        y3 = If<then_branch = c () => (float[?,4] both) { both = Add(x, other) },
            else_branch = d () => (float[?,4] rest) { rest = Slice(x, one, end, zero) }>(go)""",
    )
    for count in (0, 2, 7):
        graph.assert_agrees(n=2, m=2, count=count, go=True)
    graph.assert_agrees(n=3, m=2, count=2, go=False)
    graph.assert_refuses("other", n=3, m=2, count=2, go=True)


GROUPED = "com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1"
DECLINED = {
    f"y = {GROUPED}, sliding_window_cache=1>(x, x, x, , , x, x)": "attribute sliding_window_cache",
    f"y = {GROUPED}, unheard=0>(x, x, x, , , x, x)": "attribute unheard",
    f"y = {GROUPED}>(x, x, x, , , x, x, , , , x)": "input 10, x",
    f"a, b, c, y = {GROUPED}, qk_output=0>(x, x, x, , , x, x)": "output 3, y",
    'y = LSTM<activations=["Sigmoid", "Elu", "Tanh"]>(x, x, x)': "attribute activations",
    "y = GRU<activation_alpha=[0.5]>(x, x, x)": "attribute activation_alpha",
    "y = MaxPool<kernel_shape=[9]>(x)": "size of 9 to be at most 8",
    "y = Gather<axis=1>(x, sizes)": "index outside an axis of size 4",
    "y = Squeeze(x)": "names no axes",
    "y = com.microsoft.Relu(x)": "domain com.microsoft",
}


@pytest.mark.parametrize("node", DECLINED)
@pytest.mark.fast
def test_what_is_not_honoured_is_declined_by_name(node):
    onnx.save(onnx_model(f"g (float[n,4,8] x) => (y) {{ [odd] {node} }}", 21, sizes=np.int64([1, 2, 4])), "model.onnx")
    op = re.search(r"(\w+)[<(]", node)[1]
    with pytest.raises(TilegaugeError, match=rf"the node odd \({op}\) .*{DECLINED[node]}"):
        prepared(Path("model.onnx"), [["n", 4, 8]])


def test_an_attribute_at_its_default_asks_for_nothing(cli):
    text = 'g (float[1,1,2] x) => (int32[1,1,2] y) { [whole] y = Cast<to=6, round_mode="%s">(x) }'
    onnx.save(onnx_model(text % "up", 24), "model.onnx")
    assert {node.name for node in prepared(Path("model.onnx"), [[1, 1, 2]]).graph} == {"whole"}
    onnx.save(onnx_model(text % "down", 24), "model.onnx")
    outcome = cli("build model.onnx")
    assert outcome.status == 2 and "(the node whole (Cast) has the attribute round_mode" in outcome.err
