module attributes {transform.with_named_sequence} {
  // conv_2d_nchw_fchw 4x16x14x14xf32 32x16x3x3xf32, as strips
  util.func private @rewrite_0(%lhs: tensor<4x16x14x14xf32>, %rhs: tensor<32x16x3x3xf32>, %bias: tensor<32xf32>) -> tensor<4x32x14x14xf32> {
    %empty = tensor.empty() : tensor<4x1x14x14x16xf32>
    %image = linalg.pack %lhs inner_dims_pos = [1] inner_tiles = [16] into %empty : tensor<4x16x14x14xf32> -> tensor<4x1x14x14x16xf32>
    %view = tensor.collapse_shape %image [[0], [1, 2], [3], [4]] : tensor<4x1x14x14x16xf32> into tensor<4x14x14x16xf32>
    %empty_2 = tensor.empty() : tensor<3x3x16x32xf32>
    %transposed = linalg.transpose ins(%rhs : tensor<32x16x3x3xf32>) outs(%empty_2 : tensor<3x3x16x32xf32>) permutation = [2, 3, 1, 0]
    %windows = flow.dispatch.region -> (tensor<4x16x14x3x16xf32>) {
      %empty_3 = tensor.empty() : tensor<4x16x14x3x16xf32>
      %copied = linalg.generic {
          indexing_maps = [affine_map<(b, row, w, x, c) -> (b, row, w, x, c)>],
          iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]}
          outs(%empty_3 : tensor<4x16x14x3x16xf32>) attrs = {tilegauge.step = "windows"} {
      ^bb0(%x: f32):
        %b = linalg.index 0 : index
        %row = linalg.index 1 : index
        %w = linalg.index 2 : index
        %x_2 = linalg.index 3 : index
        %c = linalg.index 4 : index
        %at = arith.addi %w, %x_2 : index
        %outside = arith.constant 0.000000e+00 : f32
        %constant = arith.constant 1 : index
        %at_2 = arith.subi %row, %constant : index
        %constant_2 = arith.constant 13 : index
        %at_3 = arith.minui %at_2, %constant_2 : index
        %at_4 = arith.cmpi eq, %at_2, %at_3 : index
        %constant_3 = arith.constant 1 : index
        %at_5 = arith.subi %at, %constant_3 : index
        %constant_4 = arith.constant 13 : index
        %at_6 = arith.minui %at_5, %constant_4 : index
        %at_7 = arith.cmpi eq, %at_5, %at_6 : index
        %element = tensor.extract %view[%b, %at_3, %at_6, %c] : tensor<4x14x14x16xf32> loc("tilegauge.rewrite:rewrite_0")
        %inside = arith.andi %at_4, %at_7 : i1
        %element_2 = arith.select %inside, %element, %outside : f32
        linalg.yield %element_2 : f32
      } -> tensor<4x16x14x3x16xf32> loc("tilegauge.rewrite:rewrite_0")
      flow.return %copied : tensor<4x16x14x3x16xf32>
    }
    %view_2 = tensor.collapse_shape %windows [[0], [1], [2], [3, 4]] : tensor<4x16x14x3x16xf32> into tensor<4x16x14x48xf32>
    %view_3 = tensor.collapse_shape %transposed [[0], [1, 2], [3]] : tensor<3x3x16x32xf32> into tensor<3x48x32xf32>
    %empty_4 = tensor.empty() : tensor<2x3x48x16xf32>
    %packed = linalg.pack %view_3 outer_dims_perm = [2, 0, 1] inner_dims_pos = [2] inner_tiles = [16] into %empty_4 : tensor<3x48x32xf32> -> tensor<2x3x48x16xf32>
    %zero = arith.constant 0.0 : f32
    %empty_5 = tensor.empty() : tensor<4x14x14x2x16xf32>
    %zeros = linalg.fill ins(%zero : f32) outs(%empty_5 : tensor<4x14x14x2x16xf32>) -> tensor<4x14x14x2x16xf32>
    %product = linalg.generic {
        indexing_maps = [affine_map<(b, h, w, f, f_in, y, k) -> (b, h + y, w, k)>, affine_map<(b, h, w, f, f_in, y, k) -> (f, y, k, f_in)>, affine_map<(b, h, w, f, f_in, y, k) -> (b, h, w, f, f_in)>],
        iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]}
        ins(%view_2, %packed : tensor<4x16x14x48xf32>, tensor<2x3x48x16xf32>) outs(%zeros : tensor<4x14x14x2x16xf32>) {
    ^bb0(%x_3: f32, %x_4: f32, %x_5: f32):
      %mul = arith.mulf %x_3, %x_4 : f32
      %add = arith.addf %x_5, %mul : f32
      linalg.yield %add : f32
    } -> tensor<4x14x14x2x16xf32> loc("tilegauge.rewrite:rewrite_0")
    %view_4 = tensor.collapse_shape %product [[0], [1], [2], [3, 4]] : tensor<4x14x14x2x16xf32> into tensor<4x14x14x32xf32>
    %empty_6 = tensor.empty() : tensor<4x14x14x32xf32>
    %finished = linalg.generic {
        indexing_maps = [affine_map<(b, h, w, f) -> (b, h, w, f)>, affine_map<(b, h, w, f) -> (f)>, affine_map<(b, h, w, f) -> (b, h, w, f)>],
        iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
        ins(%view_4, %bias : tensor<4x14x14x32xf32>, tensor<32xf32>) outs(%empty_6 : tensor<4x14x14x32xf32>) {
    ^bb0(%x_6: f32, %x_7: f32, %x_8: f32):
      %add_2 = arith.addf %x_6, %x_7 : f32
      linalg.yield %add_2 : f32
    } -> tensor<4x14x14x32xf32> loc("tilegauge.rewrite:rewrite_0")
    %view_5 = tensor.expand_shape %finished [[0], [1, 2], [3], [4]] output_shape [4, 1, 14, 14, 32] : tensor<4x14x14x32xf32> into tensor<4x1x14x14x32xf32>
    %empty_7 = tensor.empty() : tensor<4x32x14x14xf32>
    %unpacked = linalg.unpack %view_5 inner_dims_pos = [1] inner_tiles = [32] into %empty_7 : tensor<4x1x14x14x32xf32> -> tensor<4x32x14x14xf32>
    util.return %unpacked : tensor<4x32x14x14xf32>
  }

  // conv_2d_nchw_fchw 4x32x14x14xf32 64x32x1x1xf32, as packed
  util.func private @rewrite_1(%lhs: tensor<4x32x14x14xf32>, %rhs: tensor<64x32x1x1xf32>) -> tensor<4x64x14x14xf32> {
    %empty = tensor.empty() : tensor<4x1x14x14x32xf32>
    %image = linalg.pack %lhs inner_dims_pos = [1] inner_tiles = [32] into %empty : tensor<4x32x14x14xf32> -> tensor<4x1x14x14x32xf32>
    %view = tensor.collapse_shape %image [[0], [1, 2], [3], [4]] : tensor<4x1x14x14x32xf32> into tensor<4x14x14x32xf32>
    %empty_2 = tensor.empty() : tensor<1x1x32x64xf32>
    %transposed = linalg.transpose ins(%rhs : tensor<64x32x1x1xf32>) outs(%empty_2 : tensor<1x1x32x64xf32>) permutation = [2, 3, 1, 0]
    %view_2 = tensor.collapse_shape %transposed [[0, 1, 2], [3]] : tensor<1x1x32x64xf32> into tensor<32x64xf32>
    %empty_3 = tensor.empty() : tensor<4x32x16xf32>
    %packed = linalg.pack %view_2 outer_dims_perm = [1, 0] inner_dims_pos = [1] inner_tiles = [16] into %empty_3 : tensor<32x64xf32> -> tensor<4x32x16xf32>
    %zero = arith.constant 0.0 : f32
    %empty_4 = tensor.empty() : tensor<4x14x14x4x16xf32>
    %zeros = linalg.fill ins(%zero : f32) outs(%empty_4 : tensor<4x14x14x4x16xf32>) -> tensor<4x14x14x4x16xf32>
    %product = linalg.generic {
        indexing_maps = [affine_map<(b, h, w, f, f_in, k) -> (b, h, w, k)>, affine_map<(b, h, w, f, f_in, k) -> (f, k, f_in)>, affine_map<(b, h, w, f, f_in, k) -> (b, h, w, f, f_in)>],
        iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction"]}
        ins(%view, %packed : tensor<4x14x14x32xf32>, tensor<4x32x16xf32>) outs(%zeros : tensor<4x14x14x4x16xf32>) {
    ^bb0(%x: f32, %x_2: f32, %x_3: f32):
      %mul = arith.mulf %x, %x_2 : f32
      %add = arith.addf %x_3, %mul : f32
      linalg.yield %add : f32
    } -> tensor<4x14x14x4x16xf32> loc("tilegauge.rewrite:rewrite_1")
    %view_3 = tensor.collapse_shape %product [[0], [1], [2], [3, 4]] : tensor<4x14x14x4x16xf32> into tensor<4x14x14x64xf32>
    %view_4 = tensor.expand_shape %view_3 [[0], [1, 2], [3], [4]] output_shape [4, 1, 14, 14, 64] : tensor<4x14x14x64xf32> into tensor<4x1x14x14x64xf32>
    %empty_5 = tensor.empty() : tensor<4x64x14x14xf32>
    %unpacked = linalg.unpack %view_4 inner_dims_pos = [1] inner_tiles = [64] into %empty_5 : tensor<4x1x14x14x64xf32> -> tensor<4x64x14x14xf32>
    util.return %unpacked : tensor<4x64x14x14xf32>
  }

  // matmul 4x64xf32 64x40xf32, as packed
  util.func private @rewrite_3(%lhs: tensor<4x64xf32>, %rhs: tensor<64x40xf32>) -> tensor<4x40xf32> {
    %zero = arith.constant 0.0 : f32
    %empty = tensor.empty() : tensor<3x64x16xf32>
    %packed = linalg.pack %rhs padding_value(%zero : f32) outer_dims_perm = [1, 0] inner_dims_pos = [1] inner_tiles = [16] into %empty : tensor<64x40xf32> -> tensor<3x64x16xf32>
    %result = flow.dispatch.region -> (tensor<4x40xf32>) {
      %zero_2 = arith.constant 0.0 : f32
      %empty_2 = tensor.empty() : tensor<4x3x16xf32>
      %zeros = linalg.fill ins(%zero_2 : f32) outs(%empty_2 : tensor<4x3x16xf32>) -> tensor<4x3x16xf32>
      %product = linalg.generic {
          indexing_maps = [affine_map<(d0, d1, d1_in, d2) -> (d0, d2)>, affine_map<(d0, d1, d1_in, d2) -> (d1, d2, d1_in)>, affine_map<(d0, d1, d1_in, d2) -> (d0, d1, d1_in)>],
          iterator_types = ["parallel", "parallel", "parallel", "reduction"]}
          ins(%lhs, %packed : tensor<4x64xf32>, tensor<3x64x16xf32>) outs(%zeros : tensor<4x3x16xf32>) {
      ^bb0(%x: f32, %x_2: f32, %x_3: f32):
        %mul = arith.mulf %x, %x_2 : f32
        %add = arith.addf %x_3, %mul : f32
        linalg.yield %add : f32
      } -> tensor<4x3x16xf32> loc("tilegauge.rewrite:rewrite_3")
      %empty_3 = tensor.empty() : tensor<4x40xf32>
      %unpacked = linalg.unpack %product inner_dims_pos = [1] inner_tiles = [16] into %empty_3 : tensor<4x3x16xf32> -> tensor<4x40xf32>
      flow.return %unpacked : tensor<4x40xf32>
    }
    util.return %result : tensor<4x40xf32>
  }

  transform.named_sequence @__transform_main(%module: !transform.any_op {transform.consumed}) {
    %0 = transform.structured.match ops{["linalg.conv_2d_nchw_fchw"]} attributes {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} filter_operand_types = [tensor<4x16x16x16xf32>, tensor<32x16x3x3xf32>, tensor<4x32x14x14xf32>] in %module : (!transform.any_op) -> !transform.any_op
    // rewrite_0
    transform.foreach %0 : !transform.any_op {
    ^bb0(%op2: !transform.any_op):
      transform.sequence %op2 : !transform.any_op failures(suppress) {
      ^bb0(%op4: !transform.any_op):
        transform.sequence %op4 : !transform.any_op failures(propagate) {
        ^bb0(%op6: !transform.any_op):
          %8 = transform.get_producer_of_operand %op6[0] : (!transform.any_op) -> !transform.any_op
          %9 = transform.structured.match ops{["tensor.pad"]} attributes {static_low = array<i64: 0, 0, 1, 1>, static_high = array<i64: 0, 0, 1, 1>} in %8 : (!transform.any_op) -> !transform.any_op
          %10 = transform.num_associations %9 : (!transform.any_op) -> !transform.param<i64>
          %11 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %10, %11 : !transform.param<i64>
          %13 = transform.structured.match ops{["tensor.yield"]} in %9 : (!transform.any_op) -> !transform.any_op
          %14 = transform.num_associations %13 : (!transform.any_op) -> !transform.param<i64>
          %15 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %14, %15 : !transform.param<i64>
          %17 = transform.get_producer_of_operand %13[0] : (!transform.any_op) -> !transform.any_op
          %18 = transform.structured.match ops{["arith.constant"]} attributes {value = 0.000000e+00 : f32} in %17 : (!transform.any_op) -> !transform.any_op
          %19 = transform.num_associations %18 : (!transform.any_op) -> !transform.param<i64>
          %20 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %19, %20 : !transform.param<i64>
          %22 = transform.get_producer_of_operand %op6[2] : (!transform.any_op) -> !transform.any_op
          %23 = transform.structured.match ops{["linalg.broadcast"]} attributes {dimensions = array<i64: 0, 2, 3>} in %22 : (!transform.any_op) -> !transform.any_op
          %24 = transform.num_associations %23 : (!transform.any_op) -> !transform.param<i64>
          %25 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %24, %25 : !transform.param<i64>
          %27 = transform.get_operand %9[0] : (!transform.any_op) -> !transform.any_value
          %28 = transform.get_operand %op6[1] : (!transform.any_op) -> !transform.any_value
          %29 = transform.get_operand %23[0] : (!transform.any_op) -> !transform.any_value
          %30 = transform.merge_handles %27, %28, %29 : !transform.any_value
          %31 = transform.get_result %op6[0] : (!transform.any_op) -> !transform.any_value
          %32 = transform.util.get_nearest_symbol_table %op6 : (!transform.any_op) -> !transform.any_op
          %33 = transform.util.import_symbol @rewrite_0 into %32 if undefined : (!transform.any_op) -> !transform.any_op
          %34 = transform.util.cast_and_call %33(%30) -> %31 after %op6 : (!transform.any_op, !transform.any_value, !transform.any_value, !transform.any_op) -> !transform.any_op
        }
      }
    }
    %38 = transform.structured.match ops{["util.func"]} in %module : (!transform.any_op) -> !transform.any_op
    transform.apply_dce to %38 : !transform.any_op
    %40 = transform.structured.match ops{["linalg.conv_2d_nchw_fchw"]} attributes {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} filter_operand_types = [tensor<4x32x14x14xf32>, tensor<64x32x1x1xf32>, tensor<4x64x14x14xf32>] in %module : (!transform.any_op) -> !transform.any_op
    // rewrite_1
    transform.foreach %40 : !transform.any_op {
    ^bb0(%op42: !transform.any_op):
      transform.sequence %op42 : !transform.any_op failures(suppress) {
      ^bb0(%op44: !transform.any_op):
        transform.sequence %op44 : !transform.any_op failures(propagate) {
        ^bb0(%op46: !transform.any_op):
          %48 = transform.get_producer_of_operand %op46[2] : (!transform.any_op) -> !transform.any_op
          %49 = transform.structured.match ops{["linalg.fill"]} in %48 : (!transform.any_op) -> !transform.any_op
          %50 = transform.num_associations %49 : (!transform.any_op) -> !transform.param<i64>
          %51 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %50, %51 : !transform.param<i64>
          %53 = transform.get_producer_of_operand %49[0] : (!transform.any_op) -> !transform.any_op
          %54 = transform.structured.match ops{["arith.constant"]} attributes {value = 0.000000e+00 : f32} in %53 : (!transform.any_op) -> !transform.any_op
          %55 = transform.num_associations %54 : (!transform.any_op) -> !transform.param<i64>
          %56 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %55, %56 : !transform.param<i64>
          %58 = transform.get_operand %op46[0] : (!transform.any_op) -> !transform.any_value
          %59 = transform.get_operand %op46[1] : (!transform.any_op) -> !transform.any_value
          %60 = transform.merge_handles %58, %59 : !transform.any_value
          %61 = transform.get_result %op46[0] : (!transform.any_op) -> !transform.any_value
          %62 = transform.util.get_nearest_symbol_table %op46 : (!transform.any_op) -> !transform.any_op
          %63 = transform.util.import_symbol @rewrite_1 into %62 if undefined : (!transform.any_op) -> !transform.any_op
          %64 = transform.util.cast_and_call %63(%60) -> %61 after %op46 : (!transform.any_op, !transform.any_value, !transform.any_value, !transform.any_op) -> !transform.any_op
        }
      }
    }
    %68 = transform.structured.match ops{["util.func"]} in %module : (!transform.any_op) -> !transform.any_op
    transform.apply_dce to %68 : !transform.any_op
    %70 = transform.structured.match ops{["linalg.matmul"]} attributes {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>]} filter_operand_types = [tensor<4x64xf32>, tensor<64x40xf32>, tensor<4x40xf32>] in %module : (!transform.any_op) -> !transform.any_op
    // rewrite_3
    transform.foreach %70 : !transform.any_op {
    ^bb0(%op72: !transform.any_op):
      transform.sequence %op72 : !transform.any_op failures(suppress) {
      ^bb0(%op74: !transform.any_op):
        transform.sequence %op74 : !transform.any_op failures(propagate) {
        ^bb0(%op76: !transform.any_op):
          %78 = transform.get_producer_of_operand %op76[2] : (!transform.any_op) -> !transform.any_op
          %79 = transform.structured.match ops{["linalg.fill"]} in %78 : (!transform.any_op) -> !transform.any_op
          %80 = transform.num_associations %79 : (!transform.any_op) -> !transform.param<i64>
          %81 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %80, %81 : !transform.param<i64>
          %83 = transform.get_producer_of_operand %79[0] : (!transform.any_op) -> !transform.any_op
          %84 = transform.structured.match ops{["arith.constant"]} attributes {value = 0.000000e+00 : f32} in %83 : (!transform.any_op) -> !transform.any_op
          %85 = transform.num_associations %84 : (!transform.any_op) -> !transform.param<i64>
          %86 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %85, %86 : !transform.param<i64>
          %88 = transform.get_operand %op76[0] : (!transform.any_op) -> !transform.any_value
          %89 = transform.get_operand %op76[1] : (!transform.any_op) -> !transform.any_value
          %90 = transform.merge_handles %88, %89 : !transform.any_value
          %91 = transform.get_result %op76[0] : (!transform.any_op) -> !transform.any_value
          %92 = transform.util.get_nearest_symbol_table %op76 : (!transform.any_op) -> !transform.any_op
          %93 = transform.util.import_symbol @rewrite_3 into %92 if undefined : (!transform.any_op) -> !transform.any_op
          %94 = transform.util.cast_and_call %93(%90) -> %91 after %op76 : (!transform.any_op, !transform.any_value, !transform.any_value, !transform.any_op) -> !transform.any_op
        }
      }
    }
    %98 = transform.structured.match ops{["util.func"]} in %module : (!transform.any_op) -> !transform.any_op
    transform.apply_dce to %98 : !transform.any_op
    %100 = transform.structured.match ops{["linalg.generic"]} attributes {iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>]} filter_result_type = tensor<4x32x14x14xf32> in %module : (!transform.any_op) -> !transform.any_op
    // channels last in 4x32x14x14xf32
    transform.foreach %100 : !transform.any_op {
    ^bb0(%op102: !transform.any_op):
      transform.sequence %op102 : !transform.any_op failures(suppress) {
      ^bb0(%op104: !transform.any_op):
        transform.sequence %op104 : !transform.any_op failures(propagate) {
        ^bb0(%op106: !transform.any_op):
          %108 = transform.structured.match ops{["linalg.index"]} in %op106 : (!transform.any_op) -> !transform.any_op
          %109 = transform.num_associations %108 : (!transform.any_op) -> !transform.param<i64>
          %110 = transform.param.constant 0 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %109, %110 : !transform.param<i64>
          %112 = transform.structured.pack %op106 packed_sizes = [0, 32, 0, 0] : (!transform.any_op) -> !transform.any_op
        }
      }
    }
    %116 = transform.structured.match ops{["linalg.generic"]} attributes {iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>]} filter_result_type = tensor<4x64x14x14xf32> in %module : (!transform.any_op) -> !transform.any_op
    // channels last in 4x64x14x14xf32
    transform.foreach %116 : !transform.any_op {
    ^bb0(%op118: !transform.any_op):
      transform.sequence %op118 : !transform.any_op failures(suppress) {
      ^bb0(%op120: !transform.any_op):
        transform.sequence %op120 : !transform.any_op failures(propagate) {
        ^bb0(%op122: !transform.any_op):
          %124 = transform.structured.match ops{["linalg.index"]} in %op122 : (!transform.any_op) -> !transform.any_op
          %125 = transform.num_associations %124 : (!transform.any_op) -> !transform.param<i64>
          %126 = transform.param.constant 0 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %125, %126 : !transform.param<i64>
          %128 = transform.structured.pack %op122 packed_sizes = [0, 64, 0, 0] : (!transform.any_op) -> !transform.any_op
        }
      }
    }
    %132 = transform.apply_registered_pass "inline" to %module : (!transform.any_op) -> !transform.any_op
    %133 = transform.apply_registered_pass "canonicalize" to %132 : (!transform.any_op) -> !transform.any_op
    %134 = transform.apply_registered_pass "iree-preprocessing-convert-conv-to-channels-last" to %133 : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}
