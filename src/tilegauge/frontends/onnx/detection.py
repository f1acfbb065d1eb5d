"""Writes out a detector's ops: NonMaxSuppression and RoiAlign."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from string import Template

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.fused_ops import widened
from tilegauge.frontends.onnx.nodes import Declined, dtype_of, number, optional_inputs, required_inputs
from tilegauge.ir.sizes import Size, is_open
from tilegauge.ir.types import I32, TensorType
from tilegauge.ir.writing.emit import Function, Value

_MOST_UNROLLED = 2  # samples along each side of a bin
# One dispatch goes through each image's classes. A class's list has a count, then the boxes that are kept, and then
# those that are still in the running. Each round keeps the best of those, and drops the ones that overlap it.
# The lists lie end to end in one vector, since IREE cannot fold a size of 1 out of a tensor that such a loop carries.
_SELECTION = Template("""%lists = flow.dispatch.region -> ($sized) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %c4 = arith.constant 4 : index
  %none = arith.constant 0.0 : f32
  %most = tensor.extract $most[] : tensor<i64>
  %overlap = tensor.extract $overlap[] : tensor<f32>
  %least = tensor.extract $least[] : tensor<f32>
  %room = tensor.empty($open_sizes) : $type
  %all = scf.for %row = %c0 to $rows step %c1 iter_args(%before = %room) -> ($type) {
    %image = arith.divui %row, $classes : index
    %class = arith.remui %row, $classes : index
    %head = arith.muli %row, $width : index
    %start = arith.addi %head, %c1 : index
    %listed:2 = scf.for %box = %c0 to $count step %c1 iter_args(%list = %before, %end = %start) -> ($type, index) {
      %score = tensor.extract $scores[%image, %class, %box] : $scores_type
      %passes = arith.cmpf $passing, %score, %least : f32
      %number = arith.index_cast %box : index to i32
      %longer = tensor.insert %number into %list[%end] : $type
      %added = arith.select %passes, %c1, %c0 : index
      %new_end = arith.addi %end, %added : index
      scf.yield %longer, %new_end : $type, index
    }
    %chosen:3 = scf.while (%list = %listed#0, %last_kept = %head, %end = %listed#1)
        : ($type, index, index) -> ($type, index, index) {
      %first = arith.addi %last_kept, %c1 : index
      %has_more = arith.cmpi ult, %first, %end : index
      %taken = arith.subi %last_kept, %head : index
      %so_far = arith.index_cast %taken : index to i64
      %has_room = arith.cmpi slt, %so_far, %most : i64
      %goes_on = arith.andi %has_more, %has_room : i1
      scf.condition(%goes_on) %list, %last_kept, %end : $type, index, index
    } do {
    ^bb0(%list: $type, %last_kept: index, %end: index):
      %first = arith.addi %last_kept, %c1 : index
      %second = arith.addi %last_kept, %c2 : index
      %first_number = tensor.extract %list[%first] : $type
      %first_box = arith.index_cast %first_number : i32 to index
      %first_score = tensor.extract $scores[%image, %class, %first_box] : $scores_type
      %best:3 = scf.for %at = %second to %end step %c1
          iter_args(%best_at = %first, %best_box = %first_box, %best_score = %first_score) -> (index, index, f32) {
        %number = tensor.extract %list[%at] : $type
        %box = arith.index_cast %number : i32 to index
        %score = tensor.extract $scores[%image, %class, %box] : $scores_type
        %is_higher = arith.cmpf ogt, %score, %best_score : f32
        %is_equal = arith.cmpf oeq, %score, %best_score : f32
        %is_earlier = arith.cmpi ult, %box, %best_box : index
        %wins = arith.select %is_equal, %is_earlier, %is_higher : i1
        %new_at = arith.select %wins, %at, %best_at : index
        %new_box = arith.select %wins, %box, %best_box : index
        %new_score = arith.select %wins, %score, %best_score : f32
        scf.yield %new_at, %new_box, %new_score : index, index, f32
      }
      %best_number = arith.index_cast %best#1 : index to i32
      %moved = tensor.insert %first_number into %list[%best#0] : $type
      %swapped = tensor.insert %best_number into %moved[%first] : $type
      %best_top = tensor.extract $boxes[%image, %best#1, %c0] : $boxes_type
      %best_left = tensor.extract $boxes[%image, %best#1, %c1] : $boxes_type
      %best_bottom = tensor.extract $boxes[%image, %best#1, %c2] : $boxes_type
      %best_right = tensor.extract $boxes[%image, %best#1, %c3] : $boxes_type
      %best_area = tensor.extract $boxes[%image, %best#1, %c4] : $boxes_type
      %rest:2 = scf.for %at = %second to %end step %c1
          iter_args(%own = %swapped, %own_end = %second) -> ($type, index) {
        %number = tensor.extract %own[%at] : $type
        %box = arith.index_cast %number : i32 to index
        %top = tensor.extract $boxes[%image, %box, %c0] : $boxes_type
        %left = tensor.extract $boxes[%image, %box, %c1] : $boxes_type
        %bottom = tensor.extract $boxes[%image, %box, %c2] : $boxes_type
        %right = tensor.extract $boxes[%image, %box, %c3] : $boxes_type
        %area = tensor.extract $boxes[%image, %box, %c4] : $boxes_type
        %shared_top = arith.maxnumf %top, %best_top : f32
        %shared_left = arith.maxnumf %left, %best_left : f32
        %shared_bottom = arith.minnumf %bottom, %best_bottom : f32
        %shared_right = arith.minnumf %right, %best_right : f32
        %height = arith.subf %shared_bottom, %shared_top : f32
        %width = arith.subf %shared_right, %shared_left : f32
        %has_height = arith.cmpf ogt, %height, %none : f32
        %has_width = arith.cmpf ogt, %width, %none : f32
        %meets = arith.andi %has_height, %has_width : i1
        %shared = arith.mulf %height, %width : f32
        %areas = arith.addf %area, %best_area : f32
        %union = arith.subf %areas, %shared : f32
        %share = arith.divf %shared, %union : f32
        %is_over = arith.cmpf ogt, %share, %overlap : f32
        %is_dropped = arith.andi %meets, %is_over : i1
        %longer = tensor.insert %number into %own[%own_end] : $type
        %added = arith.select %is_dropped, %c0, %c1 : index
        %new_end = arith.addi %own_end, %added : index
        scf.yield %longer, %new_end : $type, index
      }
      scf.yield %rest#0, %first, %rest#1 : $type, index, index
    }
    %taken = arith.subi %chosen#1, %head : index
    %total = arith.index_cast %taken : index to i32
    %after = tensor.insert %total into %chosen#0[%head] : $type
    scf.yield %after : $type
  }
  flow.return %all : $type
}""")


def _selection(passing: str, fn: Function) -> Value:
    """`passing` is the predicate on a score and its threshold."""

    def open_sizes(type: TensorType) -> str:
        return ", ".join(fn.size(size) for size in type.shape if is_open(size))

    def sized(type: TensorType) -> str:
        return f"{type}{{{open_sizes(type)}}}" if is_open(*type.shape) else str(type)

    boxes, scores = (value.type for value in fn.arguments[:2])
    images, classes, count = scores.shape
    lists = TensorType((images * classes * (1 + count),), I32)
    # A clone moves no data. It keeps IREE from copying an operand's producer into the dispatch, and onto its stack.
    clones = (fn.scalar("apart", f"flow.tensor.clone {value.name} : {sized(value.type)}") for value in fn.arguments)
    fields = dict(zip(("boxes", "scores", "most", "overlap", "least"), clones, strict=True))
    fields |= {"rows": fn.size(images * classes), "classes": fn.size(classes), "count": fn.size(count)}
    fields |= {"sized": sized(lists), "open_sizes": open_sizes(lists), "width": fn.size(1 + count), "passing": passing}
    fn.write(_SELECTION.substitute(fields, type=lists, boxes_type=boxes, scores_type=scores))
    return Value("%lists", lists)


def _corners_and_areas(editor: Editor, boxes: ir.Value, has_centres: bool) -> ir.Value:
    """Returns five numbers for each box: its lesser coordinates, its greater ones, and its area."""
    add, firsts, seconds = editor.add, editor.slice(boxes, 2, 0, 2), editor.slice(boxes, 2, 2, 4)
    if has_centres:
        halves = add("Mul", seconds, np.float32(0.5))
        lows, highs, sides = add("Sub", firsts, halves), add("Add", firsts, halves), seconds
    else:
        lows, highs = add("Min", firsts, seconds), add("Max", firsts, seconds)
        sides = add("Sub", highs, lows)
    return add("Concat", lows, highs, add("Mul", editor.slice(sides, 2, 0, 1), editor.slice(sides, 2, 1, 2)), axis=2)


def _suppression(editor: Editor, node: ir.Node) -> Outputs:
    """IREE's own takes one image and one class, and waits for the device at each box."""
    (boxes, scores), given, add = required_inputs(node, 0, 1), optional_inputs(node, 2, 3, 4), editor.add
    images, classes, count = editor.sizes(scores)
    for size, wanted in zip(editor.sizes(boxes), (images, count, 4), strict=True):
        editor.demands.require_equal(size, wanted)
    images, classes, count = editor.sizes(scores)
    if 0 in (images, classes, count):
        return [np.zeros((0, 3), np.int64)]
    defaults: list[Operand] = [np.int64(0), np.float32(0), np.float32(0)]
    limits = [editor.reshape(value or default) for value, default in zip(given, defaults, strict=True)]
    table = _corners_and_areas(editor, boxes, bool(node.attributes.get_int("center_point_box", 0)))
    rows, body = images * classes, partial(_selection, "ogt" if given[2] else "true")
    lists = editor.add_function([table, scores, *limits], (rows * (1 + count),), "int32", body)

    counts = editor.cast(editor.reshape(editor.slice(editor.reshape(lists, rows, 1 + count), 1, 0, 1), rows), "int64")
    ends = add("CumSum", counts, np.int64(0))
    (total,) = editor.sizes_in(editor.reduce("ReduceSum", counts, 0))
    numbers = editor.reshape(editor.count(total), total, 1)
    is_past = editor.cast(add("GreaterOrEqual", numbers, editor.reshape(ends, 1, rows)), "int64")
    row = editor.reduce("ReduceSum", is_past, 1)
    column = add("Sub", add("Add", numbers, np.int64(1)), add("Gather", add("Sub", ends, counts), row))
    place = add("Add", add("Mul", row, editor.integer(1 + count)), column)
    box = editor.cast(add("Gather", lists, place), "int64")
    image = add("Div", row, editor.integer(classes))
    return [add("Concat", image, add("Sub", row, add("Mul", image, editor.integer(classes))), box, axis=1)]


@dataclass(frozen=True)
class _Bins:
    """How each region is cut up along one axis of the map. The tensors have a row for each region."""

    starts: ir.Value  # and a column for each bin
    length: ir.Value
    samples: Operand  # in each bin
    size: Size  # of the map


def _bins(editor: Editor, node: ir.Node, regions: ir.Value, column: int, count: int, size: Size) -> _Bins:
    add, attributes, constant = editor.add, node.attributes, partial(number, like=regions)
    is_centred = attributes.get_string("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    scaled = add("Mul", regions, constant(attributes.get_float("spatial_scale", 1.0)))
    scaled = add("Sub", scaled, constant(0.5)) if is_centred else scaled
    start, end = (editor.slice(scaled, 1, at, at + 1) for at in (column, column + 2))
    whole = add("Sub", end, start) if is_centred else add("Max", add("Sub", end, start), constant(1))
    length = add("Div", whole, constant(count))
    samples: Operand = constant(attributes.get_int("sampling_ratio", 0))
    if not attributes.get_int("sampling_ratio", 0):
        samples = add("Where", add("Greater", length, constant(0)), add("Ceil", length), constant(0))
    return _Bins(add("Add", start, add("Mul", editor.count(count, dtype_of(regions)), length)), length, samples, size)


def _neighbours(editor: Editor, bins: _Bins, sample: Operand) -> list[tuple[ir.Value, ir.Value]]:
    """Returns the index and the weight of the two pixels around that sample of each bin."""
    add, constant = editor.add, partial(number, like=bins.starts)
    size, last = (editor.cast(editor.integer(n), dtype_of(bins.starts)) for n in (bins.size, bins.size - 1))
    places = add(
        "Add", bins.starts, add("Div", add("Mul", add("Add", sample, constant(0.5)), bins.length), bins.samples)
    )
    is_inside = add("And", add("GreaterOrEqual", places, constant(-1)), add("LessOrEqual", places, size))
    places = add("Where", is_inside, add("Clip", places, constant(0), last), constant(0))
    below = add("Floor", places)
    above, fraction = add("Min", add("Add", below, constant(1)), last), add("Sub", places, below)
    weights = add("Where", is_inside, add("Sub", constant(1), fraction), constant(0)), fraction
    return [(editor.cast(place, "int64"), weight) for place, weight in zip((below, above), weights, strict=True)]


def _roi_align(editor: Editor, node: ir.Node) -> Outputs:
    """Gathers whole rows of channels. Where a region's size decides its samples, a loop goes up to the most of any."""
    (x, regions, images), attributes, add = required_inputs(node), node.attributes, editor.add
    (batch, channels, height, width), (count,) = editor.sizes(x), editor.sizes(images)
    for size, wanted in zip(editor.sizes(regions), (count, 4), strict=True):
        editor.demands.require_equal(size, wanted)
    ratio, is_mean = attributes.get_int("sampling_ratio", 0), attributes.get_string("mode", "avg") == "avg"
    if ratio < 0:
        raise Declined("has a negative sampling_ratio")
    pixels = editor.reshape(add("Transpose", widened(editor, x), perm=[0, 2, 3, 1]), batch * height * width, channels)
    regions, zero = editor.cast(regions, dtype_of(pixels)), number(0, pixels)
    rows, columns = attributes.get_int("output_height", 1), attributes.get_int("output_width", 1)
    down, across = _bins(editor, node, regions, 1, rows, height), _bins(editor, node, regions, 0, columns, width)
    first_rows = add("Mul", editor.reshape(editor.below(images, batch), count, 1), editor.integer(height))
    combine = partial(add, "Add" if is_mean else "Max")

    def sampled(sample_row: Operand, sample_column: Operand) -> ir.Value:
        terms, pairs = [], (_neighbours(editor, down, sample_row), _neighbours(editor, across, sample_column))
        for (row, row_weight), (column, column_weight) in itertools.product(*pairs):
            starts = editor.reshape(add("Mul", add("Add", first_rows, row), editor.integer(width)), count, rows, 1)
            taken = add("Gather", pixels, add("Add", starts, editor.reshape(column, count, 1, columns)))
            row_weight = editor.reshape(row_weight, count, rows, 1, 1)
            terms.append(add("Mul", taken, add("Mul", row_weight, editor.reshape(column_weight, count, 1, columns, 1))))
        return reduce(combine, terms)

    def of_regions(op: str, left: Operand, right: Operand) -> ir.Value:
        return editor.reshape(add(op, left, right), 1 if ratio else count, 1, 1, 1)

    if 0 < ratio <= _MOST_UNROLLED:
        numbers = [number(sample, pixels) for sample in range(ratio)]
        total = reduce(combine, itertools.starmap(sampled, itertools.product(numbers, repeat=2)))
    else:
        most_down, most_across = (ratio or _most_samples(editor, bins) for bins in (down, across))

        def step(counter: ir.Value, goes_on: ir.Value, carried: Sequence[ir.Value]) -> list[ir.Value]:
            in_row = add("Max", editor.integer(most_across), np.int64(1))
            row, column = (editor.cast(add(op, counter, in_row), dtype_of(pixels)) for op in ("Div", "Mod"))
            is_own = add("And", of_regions("Less", row, down.samples), of_regions("Less", column, across.samples))
            value, (so_far,) = sampled(row, column), carried
            combined = add("Where", add("Equal", counter, np.int64(0)), value, combine(so_far, value))
            return [goes_on, add("Where", is_own, combined, so_far)]

        zeros = add("Expand", zero, integers(count, rows, columns, channels))
        (total,) = editor.add_loop(editor.integer(most_down * most_across), None, [(zeros, editor.sizes(zeros))], step)
    if is_mean:
        total = add("Div", total, add("Max", of_regions("Mul", down.samples, across.samples), number(1, pixels)))
    return [editor.cast(add("Transpose", total, perm=[0, 3, 1, 2]), dtype_of(x))]


def _most_samples(editor: Editor, bins: _Bins) -> Size:
    most = editor.reduce("ReduceMax", editor.value(bins.samples), 0)
    return editor.sizes_in(editor.add("Max", most, number(0, most)))[0]


DETECTION = {
    "NonMaxSuppression": Expansion(
        _suppression, "boxes scores max_output_boxes_per_class iou_threshold score_threshold", "center_point_box"
    ),
    "RoiAlign": Expansion(
        _roi_align,
        "X rois batch_indices",
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
    ),
}
