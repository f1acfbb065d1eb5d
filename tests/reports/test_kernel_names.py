import pytest

from tilegauge.core.kernel_names import short_names

pytestmark = pytest.mark.fast

SHORT = {
    "main$async_dispatch_17_batch_matmul_1x128x384x1536_f32": "17_batch_matmul_1x128x384x1536",
    "main$async_dispatch_11_softmax_1536x128xf32_dispatch_tensor_store": "11_softmax_1536x128",
    "main_graph$async_dispatch_2_matmul_Dx64x48_i8xi8xi32": "2_matmul_Dx64x48",
    "main_dispatch_3_conv_2d_nchw_fchw_1x8x4_f32": "3_conv_2d_nchw_fchw_1x8x4",
    "main_dispatch_4_slow_memcpy": "4_slow_memcpy",
    "main_dispatch_5": "dispatch_5",
    "rewrite_3_packed_196x256x1024": "rewrite_3_packed_196x256x1024",
    "rewrite_3_pad_1x64x58x58xf32": "rewrite_3_pad_1x64x58x58",
    "my_kernel_2_rows_64_wide": "my_kernel_2_rows_64_wide",
    "": "",
}


def test_a_short_name_is_the_number_the_op_and_the_shape_whatever_stands_beside_it():
    assert short_names([*SHORT, *SHORT]) == SHORT
    assert all(short_names([name]) == {name: short} for name, short in SHORT.items())


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a_dispatch_0_dot_8_f32", "b$async_dispatch_0_dot_8_f32"], ["a_0_dot_8", "b_0_dot_8"]),
        (["a_dispatch_0_dot_8_f32", "a_dispatch_0_dot_8_f16"], ["a_dispatch_0_dot_8_f32", "a_dispatch_0_dot_8_f16"]),
        (["a_dispatch_0_dot", "0_dot", "a_0_dot"], ["a_dispatch_0_dot", "0_dot", "a_0_dot"]),
    ],
)
def test_only_kernels_that_would_share_a_name_get_longer_ones(names, expected):
    assert list(short_names([*names, "a_dispatch_1_fill_8_f32"]).values()) == [*expected, "1_fill_8"]
