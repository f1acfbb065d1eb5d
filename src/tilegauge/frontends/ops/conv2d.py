"""Two-dimensional convolution."""

from dataclasses import dataclass
from typing import ClassVar

from tilegauge.core.cases import Array, Case, Expected, Peer
from tilegauge.frontends.ops.generated import Generated, described, required
from tilegauge.ir.loops import Axis, Loops, Operand

# Of the loops, and of the axes of the image, the filters and the result.
_ORDERS = {"nchw": ("bgfhwcyx", "bgchw", "gfcyx", "bgfhw"), "nhwc": ("bhwgfyxc", "bhwgc", "yxcgf", "bhwgf")}


@dataclass(frozen=True, kw_only=True)
class Conv2d(Generated):
    """An N,H,W,C image under KH,KW,C/groups,F filters; with `layout="nchw"`, N,C,H,W under F,C/groups,KH,KW."""

    op: ClassVar[str] = "conv2d"

    batch: int = described("number of independent products or images (default 1)", 1)
    in_h: int = required("image height, without padding")
    in_w: int = described("image width (default: in_h)")
    in_c: int = required("input channels")
    out_c: int = required("output channels")
    kernel_h: int = required("filter height")
    kernel_w: int = described("filter width (default: kernel_h)")
    stride_h: int = described("vertical stride (default 1)", 1)
    stride_w: int = described("horizontal stride (default: stride_h)")
    pad_h: int = described("rows of zeros above and below (default 0)", 0, low=0)
    pad_w: int = described("columns of zeros on each side (default: pad_h)", low=0)
    dilation_h: int = described("vertical distance between filter taps (default 1)", 1)
    dilation_w: int = described("horizontal distance between filter taps (default: dilation_h)")
    groups: int = described("channel groups; equal to in_c for depthwise (default 1)", 1)
    layout: str = described("nhwc (default) or nchw", "nhwc", text=True)

    def __post_init__(self) -> None:
        for stem in ("in", "kernel", "stride", "pad", "dilation"):
            self._default(f"{stem}_w", getattr(self, f"{stem}_h"))
        super().__post_init__()
        if self.layout not in ("nhwc", "nchw"):
            self._refuse(f"layout must be nhwc or nchw, not {self.layout!r}")
        if self.in_c % self.groups or self.out_c % self.groups:
            self._refuse(f"groups ({self.groups}) must divide in_c ({self.in_c}) and out_c ({self.out_c})")
        if min(self.out_h, self.out_w) < 1:
            self._refuse("the filter, with its dilation, is larger than the padded image")

    @property
    def out_h(self) -> int:
        return (self.in_h + 2 * self.pad_h - self.dilation_h * (self.kernel_h - 1) - 1) // self.stride_h + 1

    @property
    def out_w(self) -> int:
        return (self.in_w + 2 * self.pad_w - self.dilation_w * (self.kernel_w - 1) - 1) // self.stride_w + 1

    @property
    def _depthwise(self) -> bool:
        return 1 < self.groups == self.in_c == self.out_c

    def _shape_name(self) -> str:
        parts = [f"{self.batch}x{self.in_h}x{self.in_w}x{self.in_c}_f{self.out_c}_k{self.kernel_h}x{self.kernel_w}"]
        for stem, usual in (("stride", 1), ("pad", 0), ("dilation", 1)):
            pair = dict.fromkeys([getattr(self, f"{stem}_h"), getattr(self, f"{stem}_w")])
            if list(pair) != [usual]:
                parts.append(stem[0] + "x".join(map(str, pair)))
        if self.groups != 1:
            parts.append(f"g{self.groups}")
        if self.layout == "nchw":
            parts.append("nchw")
        return "_".join(parts)

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        group_c = self.in_c // self.groups
        image, result = (self.in_h, self.in_w), (self.out_h, self.out_w)
        if self.layout == "nchw":
            filters = self.out_c, group_c, self.kernel_h, self.kernel_w
            return (self.batch, self.in_c, *image), filters, (self.batch, self.out_c, *result)
        filters = self.kernel_h, self.kernel_w, group_c, self.out_c
        return (self.batch, *image, self.in_c), filters, (self.batch, *result, self.out_c)

    def _loops(self) -> tuple[Loops, tuple[str, ...]]:
        # b: image; h, w: output pixel; y, x: filter tap; g: group; c, f: input and output channel in the group.
        sizes = {"b": self.batch, "h": self.out_h, "w": self.out_w, "y": self.kernel_h, "x": self.kernel_w}
        sizes |= {"g": self.groups, "c": self.in_c // self.groups, "f": self.out_c // self.groups}
        absent = "cf" if self._depthwise else "g" if self.groups == 1 else ""
        orders = _ORDERS[self.layout]
        order, image, filters, result = ([loop for loop in loops if loop not in absent] for loops in orders)
        windows = {
            "h": Axis(self.in_h, (("h", self.stride_h), ("y", self.dilation_h)), self.pad_h),
            "w": Axis(self.in_w, (("w", self.stride_w), ("x", self.dilation_w)), self.pad_w),
        }
        dtype = self.operand_dtype
        lhs = Operand(dtype, tuple(windows.get(loop) or Axis(sizes[loop], ((loop, 1),)) for loop in image))
        rhs, total = Operand.over(dtype, sizes, filters), Operand.over(self.sum_dtype, sizes, result)
        loops = Loops({loop: sizes[loop] for loop in order}, lhs, rhs, total)
        return loops, tuple(loop for loop in "gf" if loop not in absent)

    def _named_op(self) -> str | None:
        if self.groups == 1:
            op = "conv_2d_nchw_fchw" if self.layout == "nchw" else "conv_2d_nhwc_hwcf"
        elif self._depthwise:
            op = "depthwise_conv_2d_nchw_chw" if self.layout == "nchw" else "depthwise_conv_2d_nhwc_hwc"
        elif self.layout == "nchw":
            op = "conv_2d_ngchw_gfchw"
        else:
            return None  # no named op has the group in this place of the filter
        dilations = f"dense<[{self.dilation_h}, {self.dilation_w}]> : tensor<2xi64>"
        strides = f"dense<[{self.stride_h}, {self.stride_w}]> : tensor<2xi64>"
        return f"linalg.{op} {{dilations = {dilations}, strides = {strides}}}"

    def reference(self, lhs: Array, rhs: Array) -> Array:
        import numpy as np

        if self.layout == "nchw":
            lhs, rhs = lhs.transpose(0, 2, 3, 1), rhs.transpose(2, 3, 1, 0)
        image = np.pad(lhs, [(0, 0), (self.pad_h,) * 2, (self.pad_w,) * 2, (0, 0)])
        group_c, group_f = self.in_c // self.groups, self.out_c // self.groups
        total = np.zeros((self.batch * self.out_h * self.out_w, self.groups, group_f))
        for y, x in np.ndindex(self.kernel_h, self.kernel_w):
            under_tap = image[:, y * self.dilation_h :: self.stride_h, x * self.dilation_w :: self.stride_w]
            pixels = under_tap[:, : self.out_h, : self.out_w].reshape(-1, self.groups, group_c)
            weights = rhs[y, x].reshape(group_c, self.groups, group_f)
            total += pixels * weights if group_c == 1 else np.stack(pixels.swapaxes(0, 1) @ weights.swapaxes(0, 1), 1)
        result = total.reshape(self.batch, self.out_h, self.out_w, self.out_c)
        return result.transpose(0, 3, 1, 2) if self.layout == "nchw" else result

    def _peer(self, case: Case) -> Peer:
        """ONNX Runtime gets its own layout, with the transposes left out of its time: NCHW, or NHWC for bytes."""
        import numpy as np

        from tilegauge.frontends.ops.onnx_peer import integer_peer, onnx_peer

        assert case.expected
        (image, filters, *vectors), (expected,) = case.inputs, case.expected
        layout = "nchw" if self.dtype == "f32" else "nhwc"
        order = [self.layout.index(axis) for axis in layout]
        tolerance = np.broadcast_to(expected.tolerance, expected.values.shape)
        image, expected = image.transpose(order), Expected(expected.values.transpose(order), tolerance.transpose(order))
        if self.layout == "nhwc":
            filters = filters.transpose(3, 2, 0, 1)
        steps = {"strides": [self.stride_h, self.stride_w], "dilations": [self.dilation_h, self.dilation_w]}
        attributes = {**steps, "pads": [self.pad_h, self.pad_w] * 2, "group": self.groups}
        if self.dtype != "f32":
            return integer_peer(
                "Conv", attributes, self.loops(), Case(case.name, (image, filters, *vectors), (expected,))
            )
        inputs = (image, filters, *(vector.reshape(-1, 1, 1) for vector in vectors))
        return onnx_peer("Conv", attributes, self.steps, Case(case.name, inputs, (expected,)))
