"""Convolutions in one, two and three dimensions, plain or transposed."""

from dataclasses import dataclass
from typing import ClassVar

from tilegauge.core.cases import Array, Case, Expected, Peer
from tilegauge.frontends.ops.generated import described, required
from tilegauge.frontends.ops.product import Product
from tilegauge.ir.loops import Axis, Loops, Operand

_TAPS = {"d": "z", "h": "y", "w": "x"}  # the loop over a filter's taps, for each loop over the output
_STEMS = ("in", "kernel", "stride", "pad", "dilation", "output_pad")
_TORCH_STEMS = {"stride": "stride", "padding": "pad", "dilation": "dilation"}


@dataclass(frozen=True)
class _Window:
    """One spatial axis."""

    is_transposed: bool
    size: int
    kernel: int
    stride: int
    pad: int
    dilation: int
    output_pad: int

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def outputs(self) -> int:
        if self.is_transposed:
            return (self.size - 1) * self.stride - 2 * self.pad + self.span + self.output_pad
        return (self.size + 2 * self.pad - self.span) // self.stride + 1

    def axis(self, pixel: str) -> Axis:
        """A transposed convolution is a plain one of the input spread out by the stride."""
        if self.is_transposed:
            return Axis(self.size, ((pixel, 1), (_TAPS[pixel], self.dilation)), self.span - 1 - self.pad, self.stride)
        return Axis(self.size, ((pixel, self.stride), (_TAPS[pixel], self.dilation)), self.pad)


@dataclass(frozen=True, kw_only=True)
class Convolution(Product):
    """A subclass has a field of each stem for each of its `axes`. Those of the other axes default to the first's."""

    axes: ClassVar[str]

    batch: int = described("number of independent products or images (default 1)", 1)
    in_c: int = required("input channels")
    out_c: int = required("output channels")
    groups: int = described("channel groups; equal to in_c for depthwise (default 1)", 1)
    layout: str = described("nhwc (default) for the channels last, or nchw", "nhwc", text=True)
    transposed: int = described("1 for a transposed convolution (default 0)", 0, low=0, high=1, option=True)

    def __post_init__(self) -> None:
        first = "h" if "h" in self.axes else "w"
        for stem in _STEMS:
            for axis in self.axes:
                self._default(f"{stem}_{axis}", getattr(self, f"{stem}_{first}"))
        super().__post_init__()
        if self.layout not in ("nhwc", "nchw"):
            self._refuse(f"layout must be nhwc or nchw, not {self.layout!r}")
        if self.in_c % self.groups or self.out_c % self.groups:
            self._refuse(f"groups ({self.groups}) must divide in_c ({self.in_c}) and out_c ({self.out_c})")
        if min(window.outputs for window in self._windows) < 1:
            self._refuse("the filter, with its dilation, is larger than the padded image")
        if any(window.output_pad >= (window.stride if self.transposed else 1) for window in self._windows):
            self._refuse("output_pad is for a transposed convolution, and must be less than its stride")
        if self.transposed and any(window.pad >= window.span for window in self._windows):
            self._refuse("a transposed convolution's padding must be less than its filter, with its dilation")
        if self.transposed and self.dtype in ("i8", "u8"):
            self._refuse(f"a transposed convolution cannot be of {self.dtype}")

    def _of_each_axis(self, stem: str) -> list[int]:
        return [getattr(self, f"{stem}_{axis}") for axis in self.axes]

    @property
    def _windows(self) -> list[_Window]:
        return [_Window(bool(self.transposed), *sizes) for sizes in zip(*map(self._of_each_axis, _STEMS), strict=True)]

    @property
    def _depthwise(self) -> bool:
        return 1 < self.groups == self.in_c == self.out_c

    def _shape_name(self) -> str:
        sizes, kernel = ("x".join(map(str, self._of_each_axis(stem))) for stem in ("in", "kernel"))
        parts = [f"{self.batch}x{sizes}x{self.in_c}_f{self.out_c}_k{kernel}"]
        for stem, usual in (("stride", 1), ("pad", 0), ("dilation", 1), ("output_pad", 0)):
            values = self._of_each_axis(stem)
            if set(values) != {usual}:
                parts.append(stem[0] + "x".join(map(str, values if len(set(values)) > 1 else values[:1])))
        parts += [f"g{self.groups}"] * (self.groups != 1) + ["nchw"] * (self.layout == "nchw")
        return "_".join(parts + ["transposed"] * bool(self.transposed))

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        group_c, kernel = self.in_c // self.groups, self._of_each_axis("kernel")
        image, result = self._of_each_axis("in"), [window.outputs for window in self._windows]
        if self.layout == "nchw":
            return (self.batch, self.in_c, *image), (self.out_c, group_c, *kernel), (self.batch, self.out_c, *result)
        return (self.batch, *image, self.in_c), (*kernel, group_c, self.out_c), (self.batch, *result, self.out_c)

    def _loops(self) -> tuple[Loops, tuple[str, ...]]:
        # b: image; d, h, w: output pixel; z, y, x: filter tap; g: group; c, f: input and output channel in the group.
        pixels, taps = self.axes, "".join(_TAPS[axis] for axis in self.axes)
        windows = dict(zip(pixels, self._windows, strict=True))
        sizes = {"b": self.batch, "g": self.groups, "c": self.in_c // self.groups, "f": self.out_c // self.groups}
        for pixel, window in windows.items():
            sizes |= {pixel: window.outputs, _TAPS[pixel]: window.kernel}
        # Of the loops, and of the axes of the image, the filters and the result.
        orders = f"b{pixels}gf{taps}c", f"b{pixels}gc", f"{taps}cgf", f"b{pixels}gf"
        if self.layout == "nchw":
            orders = f"bgf{pixels}c{taps}", f"bgc{pixels}", f"gfc{taps}", f"bgf{pixels}"
        absent = "cf" if self._depthwise else "g" if self.groups == 1 else ""
        order, image, filters, result = ([loop for loop in loops if loop not in absent] for loops in orders)
        axes = (windows[loop].axis(loop) if loop in windows else Axis(sizes[loop], ((loop, 1),)) for loop in image)
        lhs, rhs = Operand(self.operand_dtype, tuple(axes)), Operand.over(self.operand_dtype, sizes, filters)
        loops = Loops({loop: sizes[loop] for loop in order}, lhs, rhs, Operand.over(self.sum_dtype, sizes, result))
        return loops, tuple(loop for loop in "gf" if loop not in absent)

    def _named_op(self) -> str | None:
        axes, is_first, kind = self.axes, self.layout == "nchw", f"conv_{len(self.axes)}d"
        if self.groups == 1:
            op = f"{kind}_nc{axes}_fc{axes}" if is_first else f"{kind}_n{axes}c_{axes}cf"
        elif self._depthwise:
            op = f"depthwise_{kind}_nc{axes}_c{axes}" if is_first else f"depthwise_{kind}_n{axes}c_{axes}c"
        elif is_first and axes == "hw":
            op = "conv_2d_ngchw_gfchw"
        else:
            return None  # no named op has the group in this place of the filter
        strides = [1] * len(axes) if self.transposed else self._of_each_axis("stride")
        type, dilations = f"tensor<{len(axes)}xi64>", self._of_each_axis("dilation")
        return f"linalg.{op} {{dilations = dense<{dilations}> : {type}, strides = dense<{strides}> : {type}}}"

    def reference(self, lhs: Array, rhs: Array) -> Array:
        """Each tap takes from the padded image; or, transposed, adds to the result before that is cut to size."""
        import numpy as np

        if self.layout == "nchw":
            lhs, rhs = np.moveaxis(lhs, 1, -1), np.moveaxis(rhs, (0, 1), (-1, -2))
        windows, group_c, group_f = self._windows, self.in_c // self.groups, self.out_c // self.groups
        image = lhs if self.transposed else np.pad(lhs, [(0, 0), *((one.pad,) * 2 for one in windows), (0, 0)])
        margins = [one.pad * self.transposed for one in windows]
        sizes = [one.outputs + 2 * margin for one, margin in zip(windows, margins, strict=True)]
        total = np.zeros((self.batch, *sizes, self.out_c))
        for tap in np.ndindex(*self._of_each_axis("kernel")):
            places = [slice(None)]
            for at, one in zip(tap, windows, strict=True):
                if self.transposed:
                    first, count = one.span - 1 - at * one.dilation, one.size
                else:
                    first, count = at * one.dilation, one.outputs
                places.append(slice(first, first + (count - 1) * one.stride + 1, one.stride))
            source, target = (image, total[tuple(places)]) if self.transposed else (image[tuple(places)], total)
            pixels, weights = source.reshape(-1, self.groups, group_c), rhs[tap].reshape(group_c, self.groups, group_f)
            sums = pixels * weights if group_c == 1 else (pixels.swapaxes(0, 1) @ weights.swapaxes(0, 1)).swapaxes(0, 1)
            target += sums.reshape(target.shape)
        result = total[
            (slice(None), *(slice(margin, size - margin) for margin, size in zip(margins, sizes, strict=True)))
        ]
        return np.moveaxis(result, -1, 1) if self.layout == "nchw" else result

    def _torch_peer(self, case: Case) -> Peer | None:
        if self.transposed or self.dtype != self.result_dtype or not self.operand_dtype.is_float:
            return None
        window = {name: self._of_each_axis(stem) for name, stem in _TORCH_STEMS.items()}
        options = {"channels_last": self.layout == "nhwc", "steps": self.steps, "groups": self.groups, **window}
        return Peer("cudnn", case, torch_op="convolution", options=options)

    def _peer(self, case: Case) -> Peer:
        """ONNX Runtime gets its own layout, with the transposes left out of its time: NCHW, or NHWC for bytes."""
        import numpy as np

        from tilegauge.frontends.ops.onnx_peer import integer_peer, onnx_peer

        assert case.expected
        (image, filters, *vectors), (expected,), is_float = case.inputs, case.expected, self.dtype == "f32"
        channels = 1 if self.layout == "nchw" else -1, 1 if is_float else -1
        arrays = image, expected.values, np.broadcast_to(expected.tolerance, expected.values.shape)
        image, values, tolerance = (np.moveaxis(array, *channels) for array in arrays)
        filters = filters if self.layout == "nchw" else np.moveaxis(filters, (-1, -2), (0, 1))
        attributes = {f"{stem}s": self._of_each_axis(stem) for stem in ("stride", "dilation")}
        attributes["pads"], answers = self._of_each_axis("pad") * 2, (Expected(values, tolerance),)
        if self.transposed:
            by_group = np.flip(filters, tuple(range(2, filters.ndim))).reshape(self.groups, -1, *filters.shape[1:])
            filters = by_group.swapaxes(1, 2).reshape(self.in_c, -1, *filters.shape[2:])
            attributes["output_padding"] = self._of_each_axis("output_pad")
        op, grouped = "ConvTranspose" if self.transposed else "Conv", {**attributes, "group": self.groups}
        if not is_float:
            return integer_peer(op, grouped, self.loops(), Case(case.name, (image, filters, *vectors), answers))
        inputs = (image, filters, *(vector.reshape(-1, *[1] * len(self.axes)) for vector in vectors))
        return onnx_peer(op, grouped, self.steps, Case(case.name, inputs, answers))


@dataclass(frozen=True, kw_only=True)
class Conv1d(Convolution):
    """An N,W,C signal under KW,C/groups,F filters; with `layout="nchw"`, N,C,W under F,C/groups,KW."""

    op: ClassVar[str] = "conv1d"
    axes: ClassVar[str] = "w"

    in_w: int = required("length, without padding")
    kernel_w: int = required("filter length")
    stride_w: int = described("stride (default 1)", 1)
    pad_w: int = described("zeros on each side (default 0)", 0, low=0)
    dilation_w: int = described("distance between filter taps (default 1)", 1)
    output_pad_w: int = described("more outputs at the end (default 0)", 0, low=0, option=True)


@dataclass(frozen=True, kw_only=True)
class Conv2d(Convolution):
    """An N,H,W,C image under KH,KW,C/groups,F filters; with `layout="nchw"`, N,C,H,W under F,C/groups,KH,KW."""

    op: ClassVar[str] = "conv2d"
    axes: ClassVar[str] = "hw"

    in_h: int = required("image height, without padding")
    in_w: int = described("image width (default: in_h)")
    kernel_h: int = required("filter height")
    kernel_w: int = described("filter width (default: kernel_h)")
    stride_h: int = described("vertical stride (default 1)", 1)
    stride_w: int = described("horizontal stride (default: stride_h)")
    pad_h: int = described("rows of zeros above and below (default 0)", 0, low=0)
    pad_w: int = described("columns of zeros on each side (default: pad_h)", low=0)
    dilation_h: int = described("vertical distance between filter taps (default 1)", 1)
    dilation_w: int = described("horizontal distance between filter taps (default: dilation_h)")
    output_pad_h: int = described("more rows at the end of a transposed result (default 0)", 0, low=0, option=True)
    output_pad_w: int = described("likewise, more columns (default: output_pad_h)", low=0, option=True)

    @property
    def out_h(self) -> int:
        return self._windows[-2].outputs

    @property
    def out_w(self) -> int:
        return self._windows[-1].outputs


@dataclass(frozen=True, kw_only=True)
class Conv3d(Conv2d):
    """As `Conv2d`, with a depth before the height."""

    op: ClassVar[str] = "conv3d"
    axes: ClassVar[str] = "dhw"

    in_d: int = described("depth, without padding (default: in_h)")
    kernel_d: int = described("filter depth (default: kernel_h)")
    stride_d: int = described("stride in depth (default: stride_h)")
    pad_d: int = described("planes of zeros in front and behind (default: pad_h)", low=0)
    dilation_d: int = described("distance between filter taps in depth (default: dilation_h)")
    output_pad_d: int = described("more planes at the end (default: output_pad_h)", low=0, option=True)
