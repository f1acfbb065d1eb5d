"""What random graphs have found, shrunk. Each is built and called as they are."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from fuzzing.examiner import Examiner
from fuzzing.feeds import Feed
from fuzzing.outcome import Kind
from fuzzing.trial import Trial
from graphs import normal, onnx_model
from onnx import helper

GIVEN = [{"N": 3, "M": 4}, {"N": 6, "M": 10}]
UNSEEN = [{"N": n, "M": m} for n, m in ((1, 1), (2, 6), (5, 7), (4, 2), (0, 4), (3, 0))]


@dataclass(frozen=True)
class Find:
    """The graph is called at each of the sizes above, and with each of `values` in one element of that input."""

    text: str
    constants: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)
    opset: int = 21


FINDS = {
    "instance and group norms of an open image": Find(
        """g (float[2,4,N,M] x) => (float[?,?,?,?] y, float[?,?,?,?] z) {
        y = InstanceNormalization(x, gain, shift)  z = GroupNormalization<num_groups=2>(x, gain, shift) }""",
        {"gain": normal(4), "shift": normal(2, 2).ravel()},
    ),
    "padding that cuts": Find(
        """g (float[N,M,6] x, float[2,5] z) => (float[?,?,?] y, float[?,?] fixed) {
        y = Pad(x, pads, fill)  fixed = Pad(z, others, fill) }""",
        {"pads": np.int64([0, 1, 2, 0, 0, -1]), "others": np.int64([-1, 2, 1, -3]), "fill": np.float32(0.5)},
    ),
    "products of no terms": Find(
        """g (float[3,0] x, float[0,4] w, float[4] c) => (float[3,4] y) {
        z = MatMul(x, w)  g = Gemm<beta=2.0>(x, w, c)  y = Add(z, g) }"""
    ),
    "a norm in halves whose squares overflow": Find(
        """g (float16[4,8] x) => (float16[4,8] y) {
        squares = Mul(x, x)  mean = ReduceMean(squares, last)  root = Sqrt(mean)  y = Div(x, root) }""",
        {"last": np.int64([-1])},
        {"x": [300, 60000]},
    ),
    "a grid whose definition has branches": Find(
        "g (float[2,2,3] theta) => (float[2,5,6,2] y) { y = AffineGrid(theta, size) }",
        {"size": np.int64([2, 3, 5, 6])},
    ),
    "a depthwise transposed convolution that works its own padding out": Find(
        """g (float[N,3,8] x) => (float[?,?,?] y) {
        y = ConvTranspose<auto_pad="SAME_LOWER", group=3, strides=[2]>(x, w) }""",
        {"w": normal(3, 1, 5)},
    ),
    "a cast to bytes like others": Find(
        """g (float[4,8] x, uint8[1] like) => (uint8[4,8] y) {
        size = Abs(x)  within = Min(size, top)  y = CastLike(within, like) }""",
        {"top": np.float32(250)},
        {"x": [200]},
    ),
    "both modes of DepthToSpace": Find(
        """g (float[1,8,N,M] x) => (float[?,?,?,?] y, float[?,?,?,?] z, float[?,?,?,?] back) {
        y = DepthToSpace<blocksize=2, mode="CRD">(x)  z = DepthToSpace<blocksize=2>(x)
        back = SpaceToDepth<blocksize=2>(y) }"""
    ),
    "an exclusive sum before a huge value": Find(
        """g (float[N,M] x) => (float[?,?] y, float[?,?] z) {
        y = CumSum<exclusive=1>(x, last)  z = CumSum<exclusive=1, reverse=1>(x, last) }""",
        {"last": np.int64(-1)},
        {"x": [1e15, np.inf]},
    ),
    "Einsum with an open batch": Find(
        """g (float[N,M,5] x, float[5,8] w, float[1,M,3] b) => (float[?,?,?] y, float[?,?] z) {
        y = Einsum<equation="bik,kj->bij">(x, w)  z = Einsum<equation="...ik,...ij->...j">(x, b) }"""
    ),
    "Expand to a lower rank, and a batch times a vector": Find(
        """g (float[3,1,4] x, float[4] v) => (float[3,2,4] y, float[3,2] z, float[3,4] other) {
        y = Expand(x, shape)  z = MatMul(y, v)  other = MatMul(pair, y) }""",
        {"shape": np.int64([2, 1]), "pair": normal(2)},
    ),
    "Resize of an open size": Find(
        """g (float[1,2,3,M] x) => (float[?,?,?,?] y, float[?,?,?,?] z) {
        y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, , , sizes)
        z = Resize<mode="nearest">(x, , scales) }""",
        {"sizes": np.int64([1, 2, 3, 8]), "scales": np.float32([1, 1, 2, 1.7])},
        {"x": [np.nan]},
    ),
    "a NaN among the ranked": Find(
        """g (float[2,9] x) => (float[2,3] y, int64[2,3] at, float[2,3] z) {
        y, at = TopK(x, k)  z, unused = TopK<largest=0>(x, k) }""",
        {"k": np.int64([3])},
        {"x": [np.nan, -np.inf]},
    ),
    "the last of equal extremes on an open axis": Find(
        "g (float[N,M] x) => (int64[?,?] y) { whole = Floor(x)  y = ArgMax<axis=1, select_last_index=1>(whole) }"
    ),
    "a scatter that keeps the least": Find(
        """g (float[N,4] x, int32[N,3] at, float[N,3] new) => (float[?,?] y) {
        y = ScatterElements<axis=1, reduction="min">(x, at, new) }""",
        values={"at": [-4, 3, 4, -5]},
    ),
    "a depthwise ConvTranspose of an open image": Find(
        """g (float[1,4,N,M] x) => (float[?,?,?,?] y) {
        y = ConvTranspose<group=4, strides=[3,2], dilations=[1,2], pads=[1,0,2,1], output_padding=[1,0]>(x, w, b) }""",
        {"w": normal(4, 1, 3, 2), "b": normal(4)},
    ),
    "a ConvTranspose whose pads cut all of its result": Find(
        "g (float[1,2,N] x) => (float[?,?,?] y) { y = ConvTranspose<strides=[2], pads=[3,4]>(x, w) }",
        {"w": normal(2, 3, 5)},
    ),
    "a NaN through Sign, Min, Max and Clip, and a zero under a norm": Find(
        """g (float[2,4] x, float[4] b) => (float[2,4] s, float[2,4] y, float[2,4] z, float[2,4] c, float[2,4] n) {
        s = Sign(x)  y = Min(x, b)  z = Max(x, b)  c = Clip(x, , top)  r = Relu(x)  n = LpNormalization<axis=0>(r) }""",
        {"top": np.float32(0.5)},
        {"x": [np.nan], "b": [np.nan]},
    ),
    "a recurrence of no steps": Find(
        """g (float[2,3,4] x, int32[3] lengths, float[1,3,2] start) => (float[1,3,2] y) {
        all, y = LSTM<hidden_size=2>(x, w, r, , lengths, start) }""",
        {"w": normal(1, 8, 4), "r": normal(1, 8, 2)},
        {"lengths": [0, 2, 3, -1]},
    ),
    "a pool of an image under its kernel": Find(
        "g (float[1,2,N,M] x) => (float[?,?,?,?] y) { y = MaxPool<kernel_shape=[3,3], strides=[3,3]>(x) }"
    ),
    "an open size of 1 under Where and a comparison": Find(
        """g (float[N,M] x, float[K,M] b) => (float[?,?] y) { less = Less(x, b)  y = Where(less, x, b) }"""
    ),
    "a product with an open depth, after a transposition": Find(
        """g (float[2,N,3,M] x, float[7,N,2,M] b) => (float[?,?,?,?] y) {
        s = Softmax(x)  t = Transpose<perm=[2,1,3,0]>(b)  y = MatMul(s, t) }"""
    ),
    "an empty batch times a batch of one": Find(
        "g (float[N,M,3,5] x, float[1,M,5,2] b) => (float[?,?,?,?] y) { y = MatMul(x, b) }"
    ),
    "a product of a broadcast state": Find(
        'g (float[2,N,16] x) => (float[?,?,?,?] y) { y = RNN<direction="reverse", hidden_size=16>(x, w, w) }',
        {"w": normal(1, 16, 16) / 4},
    ),
    "TopK down an open axis": Find(
        "g (float[N,M] x) => (float[?,?] y, int64[?,?] at) { t = Tanh(x)  y, at = TopK<axis=0>(t, k) }",
        {"k": np.int64([2])},
    ),
    "LayerNormalization before ONNX had it": Find(
        "g (float[2,8] x) => (float[2,8] y) { y = LayerNormalization(x, gain) }", {"gain": normal(8)}, opset=13
    ),
    "global pools of an empty image": Find(
        "g (float[N,3,M] x) => (float[?,?,?] y, float[?,?,?] z) { y = GlobalAveragePool(x)  z = GlobalMaxPool(x) }"
    ),
    "a padded pool of an empty image": Find(
        "g (float[2,3,N,M] x) => (float[?,?,?,?] y) { y = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(x) }"
    ),
    "a mean of halves whose sum overflows": Find(
        "g (float16[9,4] x) => (float16[9,1] y) { a = Sigmoid(x)  s = Mul(a, large)  y = ReduceMean(s, last) }",
        {"large": np.float16(60000), "last": np.int64([-1])},
    ),
    "a norm of halves whose squares vanish": Find(
        "g (float16[9,4] x) => (float16[9,4] y) { a = Sigmoid(x)  s = Mul(a, small)  y = LpNormalization(s) }",
        {"small": np.float16(2**-12)},
    ),
    "weights in blocks times a slice": Find(
        """g (float[3,9,36] x) => (float[3,9,17] y) { part = Slice(x, start, end, last)
        w = DequantizeLinear<axis=0, block_size=32>(codes, scales, zeros)  y = MatMul(part, w) }""",
        {"start": np.int64([3]), "end": np.int64([35]), "last": np.int64([-1]), "scales": 1 + normal(1, 17) ** 2}
        | {"codes": np.uint8(abs(normal(32, 17)) * 40), "zeros": np.full((1, 17), 30, np.uint8)},
    ),
    "a GRU whose new state is huge": Find(
        """g (float[2,N,4] x) => (float[?,?,?,?] y) {
        y = GRU<activations=["Sigmoid","Relu"], hidden_size=3>(x, w, r) }""",
        {"w": normal(1, 9, 4), "r": normal(1, 9, 3)},
        {"x": [1e15, -1e15]},
    ),
    "a pool after a loop, all of whose sizes are guessed": Find(
        """g (float[N,5,M,16] x) => (float[?,?,?,?] y) {
        z = Loop<body = b (int64 i, bool go, float[?,?,?,?] h) => (bool again, float[?,?,?,?] next) {
            again = Identity(go)  next = Tanh(h) }>(three, yes, x)
        y = AveragePool<count_include_pad=1, kernel_shape=[3,3], pads=[1,1,1,1]>(z) }""",
        {"three": np.int64(3), "yes": np.True_},
    ),
    "a norm of short rows keeps its rewrite": Find(
        """g (float[N,9,5,5] x) => (float[?,?,?,?] y) {
        n = SimplifiedLayerNormalization<epsilon=0.00001>(x, gain)  y = Softsign(n) }""",
        {"gain": normal(5)},
    ),
    "one index into an axis of one": Find(
        """g (float[2,5] x, int64 at) => (float[5] y) {
        row = ReduceMax(x, first)  less = Sub(at, one)  index = Div(less, two)
        y = Gather(row, index) }""",
        {"first": np.int64([0]), "one": np.int64(1), "two": np.int64(2)},
        {"at": [3, -1, -3]},
    ),
    "a mean of nothing that is then quantized": Find(
        """g (float[2,N,16] x) => (float[?,?] y) {
        mean = ReduceMean<keepdims=0>(x, axes)  q = QuantizeLinear(mean, step, zero)
        y = DequantizeLinear(q, step, zero) }""",
        {"axes": np.int64([1]), "step": np.float32(0.04), "zero": np.uint8(128)},
    ),
    "LogSoftmax in f16": Find("g (float16[2,4] x) => (float16[2,4] y) { y = LogSoftmax(x) }"),
    "LogSoftmax of a row of one": Find("g (float[N,M] x) => (float[?,?] y) { y = LogSoftmax(x) }"),
    "negative positions of a rotary embedding": Find(
        """g (float[1,2,3,8] x, int64[1,3] at) => (float[1,2,3,8] y, float[1,2,3,8] z) {
        y = RotaryEmbedding(x, cos, sin, at)  z = com.microsoft.RotaryEmbedding(x, at, cos, sin) }""",
        {"cos": normal(5, 4), "sin": normal(4, 5).T.copy()},
        {"at": [-1, 4, 5]},
        opset=23,
    ),
    "negative ids of an embedding": Find(
        """g (int32[1,3] ids, int32[1,3] kinds, int32[1,3] at) => (float[1,3,8] y, int32[1] count) {
        y, count = com.microsoft.EmbedLayerNormalization(ids, kinds, words, places, segments, gain, gain, , at) }""",
        {"words": normal(6, 8), "places": normal(5, 8), "segments": normal(3, 8), "gain": normal(8)},
        {"ids": [-1, 6], "kinds": [-1, 3], "at": [-1, 5]},
    ),
}


@pytest.fixture(scope="module")
def examiner():
    with Examiner() as examiner:
        yield examiner


def trial_of(find):
    model, rng = onnx_model(find.text, find.opset, **find.constants), np.random.default_rng(0)

    def inputs(sizes):
        """The size K is N, unless it is given."""
        sizes, arrays = {"K": sizes["N"]} | sizes, {}
        for value in model.graph.input:
            tensor = value.type.tensor_type
            shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            values = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(1, 3, shape)
            arrays[value.name] = values.astype(dtype)
        return arrays

    is_open = "?" in find.text
    feeds = [Feed(str(sizes), inputs(sizes)) for sizes in [*UNSEEN, GIVEN[0] | {"K": 1}] if is_open]
    for name, values in find.values.items():
        for value in values:
            feeds.append(Feed(f"{name} has {value}", arrays := inputs(GIVEN[1])))
            arrays[name].flat[arrays[name].size // 3] = value
    return Trial(model, [inputs(sizes) for sizes in GIVEN[: 1 + is_open]], [*feeds, Feed("fresh", inputs(GIVEN[0]))])


@pytest.mark.parametrize("name", FINDS)
def test_a_find_stays_mended(examiner, name):
    outcome = examiner.examine(trial_of(FINDS[name]))
    assert (outcome.kind, outcome.reason, outcome.note) == (Kind.RIGHT, "", ""), outcome.feed
