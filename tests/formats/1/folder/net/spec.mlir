module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%kernel: !transform.any_op {transform.consumed}) -> !transform.any_op attributes {iree_codegen.tuning_spec_entrypoint} {
    %0 = transform.apply_registered_pass "iree-codegen-rematerialize-parallel-ops" to %kernel : (!transform.any_op) -> !transform.any_op
    %1 = transform.apply_registered_pass "iree-codegen-insert-batch-dim-for-batchless-conv" to %0 : (!transform.any_op) -> !transform.any_op
    %2 = transform.apply_registered_pass "iree-llvmcpu-expand-f16-op-to-f32" to %1 : (!transform.any_op) -> !transform.any_op
    %3 = transform.apply_registered_pass "iree-convert-accgemm-to-gemm" to %2 : (!transform.any_op) -> !transform.any_op
    // dispatch_0_elementwise_broadcast_4x16x14x3x16_f32
    transform.foreach %3 : !transform.any_op {
    ^bb0(%op5: !transform.any_op):
      transform.sequence %op5 : !transform.any_op failures(suppress) {
      ^bb0(%op7: !transform.any_op):
        transform.sequence %op7 : !transform.any_op failures(propagate) {
        ^bb0(%op9: !transform.any_op):
          %11 = transform.structured.match interface{TilingInterface} in %op9 : (!transform.any_op) -> !transform.any_op
          %12 = transform.num_associations %11 : (!transform.any_op) -> !transform.param<i64>
          %13 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %12, %13 : !transform.param<i64>
          %part0 = transform.split_handle %11 : (!transform.any_op) -> (!transform.any_op)
          %16 = transform.structured.match ops{["linalg.generic"]} attributes {indexing_maps = [affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3, d4)>]} filter_operand_types = [tensor<4x16x14x3x16xf32>] in %part0 : (!transform.any_op) -> !transform.any_op
          %17 = transform.num_associations %16 : (!transform.any_op) -> !transform.param<i64>
          %18 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %17, %18 : !transform.param<i64>
          %20 = transform.structured.match ops{["arith.addi"]} in %part0 : (!transform.any_op) -> !transform.any_op
          %21 = transform.num_associations %20 : (!transform.any_op) -> !transform.param<i64>
          %22 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %21, %22 : !transform.param<i64>
          %24 = transform.structured.match ops{["arith.andi"]} in %part0 : (!transform.any_op) -> !transform.any_op
          %25 = transform.num_associations %24 : (!transform.any_op) -> !transform.param<i64>
          %26 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %25, %26 : !transform.param<i64>
          %28 = transform.structured.match ops{["arith.cmpi"]} in %part0 : (!transform.any_op) -> !transform.any_op
          %29 = transform.num_associations %28 : (!transform.any_op) -> !transform.param<i64>
          %30 = transform.param.constant 2 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %29, %30 : !transform.param<i64>
          %32 = transform.structured.match ops{["arith.minui"]} in %part0 : (!transform.any_op) -> !transform.any_op
          %33 = transform.num_associations %32 : (!transform.any_op) -> !transform.param<i64>
          %34 = transform.param.constant 2 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %33, %34 : !transform.param<i64>
          %36 = transform.structured.match ops{["arith.select"]} in %part0 : (!transform.any_op) -> !transform.any_op
          %37 = transform.num_associations %36 : (!transform.any_op) -> !transform.param<i64>
          %38 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %37, %38 : !transform.param<i64>
          %40 = transform.structured.match ops{["arith.subi"]} in %part0 : (!transform.any_op) -> !transform.any_op
          %41 = transform.num_associations %40 : (!transform.any_op) -> !transform.param<i64>
          %42 = transform.param.constant 2 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %41, %42 : !transform.param<i64>
          %44 = transform.structured.match ops{["linalg.index"]} in %part0 : (!transform.any_op) -> !transform.any_op
          %45 = transform.num_associations %44 : (!transform.any_op) -> !transform.param<i64>
          %46 = transform.param.constant 5 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %45, %46 : !transform.param<i64>
          %48 = transform.structured.match ops{["linalg.yield"]} in %part0 : (!transform.any_op) -> !transform.any_op
          %49 = transform.num_associations %48 : (!transform.any_op) -> !transform.param<i64>
          %50 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %49, %50 : !transform.param<i64>
          %52 = transform.structured.match ops{["tensor.extract"]} in %part0 : (!transform.any_op) -> !transform.any_op
          %53 = transform.num_associations %52 : (!transform.any_op) -> !transform.param<i64>
          %54 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %53, %54 : !transform.param<i64>
          %56 = transform.structured.match  in %part0 : (!transform.any_op) -> !transform.any_op
          %57 = transform.num_associations %56 : (!transform.any_op) -> !transform.param<i64>
          %58 = transform.param.constant 17 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %57, %58 : !transform.param<i64>
          %60 = transform.param.constant "dispatch_0_elementwise_broadcast_4x16x14x3x16_f32" -> !transform.any_param
          transform.annotate %part0 "tilegauge.step" = %60 : !transform.any_op, !transform.any_param
          %dispatch_0_elementwise_broadcast_4x16x14x3x16_f32_compilation_info = transform.param.constant #iree_codegen.compilation_info<
      lowering_config = #iree_cpu.lowering_config<distribution = [1, 4, 14, 3, 16], vector_common_parallel = [1, 1, 1, 1, 16]>,
      translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>>> -> !transform.any_param
          transform.annotate %part0 "compilation_info" = %dispatch_0_elementwise_broadcast_4x16x14x3x16_f32_compilation_info : !transform.any_op, !transform.any_param
        }
      }
    }
    // dispatch_1_conv_4x14x14x2x16x3x48_f32
    transform.foreach %3 : !transform.any_op {
    ^bb0(%op68: !transform.any_op):
      transform.sequence %op68 : !transform.any_op failures(suppress) {
      ^bb0(%op70: !transform.any_op):
        transform.sequence %op70 : !transform.any_op failures(propagate) {
        ^bb0(%op72: !transform.any_op):
          %74 = transform.structured.match interface{TilingInterface} in %op72 : (!transform.any_op) -> !transform.any_op
          %75 = transform.num_associations %74 : (!transform.any_op) -> !transform.param<i64>
          %76 = transform.param.constant 3 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %75, %76 : !transform.param<i64>
          %part0, %part1, %part2 = transform.split_handle %74 : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op)
          %79 = transform.structured.match ops{["linalg.fill"]} filter_operand_types = [f32, tensor<4x14x14x2x16xf32>] in %part0 : (!transform.any_op) -> !transform.any_op
          %80 = transform.num_associations %79 : (!transform.any_op) -> !transform.param<i64>
          %81 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %80, %81 : !transform.param<i64>
          %83 = transform.structured.match ops{["linalg.generic"]} attributes {indexing_maps = [affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 + d5, d2, d6)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d3, d5, d6, d4)>, affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3, d4)>]} filter_operand_types = [tensor<4x16x14x48xf32>, tensor<2x3x48x16xf32>, tensor<4x14x14x2x16xf32>] in %part1 : (!transform.any_op) -> !transform.any_op
          %84 = transform.num_associations %83 : (!transform.any_op) -> !transform.param<i64>
          %85 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %84, %85 : !transform.param<i64>
          %87 = transform.structured.match ops{["arith.addf"]} in %part1 : (!transform.any_op) -> !transform.any_op
          %88 = transform.num_associations %87 : (!transform.any_op) -> !transform.param<i64>
          %89 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %88, %89 : !transform.param<i64>
          %91 = transform.structured.match ops{["arith.mulf"]} in %part1 : (!transform.any_op) -> !transform.any_op
          %92 = transform.num_associations %91 : (!transform.any_op) -> !transform.param<i64>
          %93 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %92, %93 : !transform.param<i64>
          %95 = transform.structured.match ops{["linalg.yield"]} in %part1 : (!transform.any_op) -> !transform.any_op
          %96 = transform.num_associations %95 : (!transform.any_op) -> !transform.param<i64>
          %97 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %96, %97 : !transform.param<i64>
          %99 = transform.structured.match  in %part1 : (!transform.any_op) -> !transform.any_op
          %100 = transform.num_associations %99 : (!transform.any_op) -> !transform.param<i64>
          %101 = transform.param.constant 4 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %100, %101 : !transform.param<i64>
          %103 = transform.structured.match ops{["linalg.generic"]} attributes {indexing_maps = [affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3, d4)>, affine_map<(d0, d1, d2, d3, d4) -> (d3, d4)>, affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3, d4)>]} filter_operand_types = [tensor<4x14x14x2x16xf32>, tensor<2x16xf32>, tensor<4x14x14x2x16xf32>] in %part2 : (!transform.any_op) -> !transform.any_op
          %104 = transform.num_associations %103 : (!transform.any_op) -> !transform.param<i64>
          %105 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %104, %105 : !transform.param<i64>
          %107 = transform.structured.match ops{["arith.addf"]} in %part2 : (!transform.any_op) -> !transform.any_op
          %108 = transform.num_associations %107 : (!transform.any_op) -> !transform.param<i64>
          %109 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %108, %109 : !transform.param<i64>
          %111 = transform.structured.match ops{["arith.cmpf"]} in %part2 : (!transform.any_op) -> !transform.any_op
          %112 = transform.num_associations %111 : (!transform.any_op) -> !transform.param<i64>
          %113 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %112, %113 : !transform.param<i64>
          %115 = transform.structured.match ops{["arith.select"]} in %part2 : (!transform.any_op) -> !transform.any_op
          %116 = transform.num_associations %115 : (!transform.any_op) -> !transform.param<i64>
          %117 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %116, %117 : !transform.param<i64>
          %119 = transform.structured.match ops{["linalg.yield"]} in %part2 : (!transform.any_op) -> !transform.any_op
          %120 = transform.num_associations %119 : (!transform.any_op) -> !transform.param<i64>
          %121 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %120, %121 : !transform.param<i64>
          %123 = transform.structured.match  in %part2 : (!transform.any_op) -> !transform.any_op
          %124 = transform.num_associations %123 : (!transform.any_op) -> !transform.param<i64>
          %125 = transform.param.constant 5 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %124, %125 : !transform.param<i64>
          %127 = transform.param.constant "dispatch_1_conv_4x14x14x2x16x3x48_f32" -> !transform.any_param
          transform.annotate %part1 "tilegauge.step" = %127 : !transform.any_op, !transform.any_param
          %dispatch_1_conv_4x14x14x2x16x3x48_f32_compilation_info = transform.param.constant #iree_codegen.compilation_info<
      lowering_config = #iree_cpu.lowering_config<distribution = [1, 7, 14, 2, 16, 0, 0], vector_common_parallel = [1, 1, 5, 1, 16, 0, 0], vector_reduction = [0, 0, 0, 0, 0, 1, 4]>,
      translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.pass_pipeline<"iree-codegen-tile-and-distribute-to-workgroups-using-forall-op,iree-codegen-bufferize-dispatch-tensor-load-store,iree-codegen-combine-result-layout-transformation,iree-codegen-config-tracking-canonicalize,cse,iree-codegen-propagate-dispatch-size-bounds,iree-llvmcpu-tile-and-fuse-producer-consumer{tiling-level=vector_common_parallel only-fuse-producer-input-operands=false},iree-llvmcpu-tile{tiling-level=vector_reduction},iree-codegen-forall-to-for,iree-llvmcpu-peel,linalg-fold-unit-extent-dims{use-rank-reducing-slices},canonicalize,cse,iree-codegen-generic-vectorization{enable-vector-masking=true use-configured-vector-sizes=false},iree-codegen-optimize-tensor-insert-extract-slices,canonicalize,cse,iree-llvmcpu-verify-vector-size-legality,iree-codegen-llvmcpu-bufferization-pipeline,iree-codegen-propagate-dispatch-size-bounds,iree-codegen-remove-single-iteration-loop,iree-codegen-drop-vector-unit-dims,iree-llvmcpu-virtual-vector-lowering{split-transfers=linalg-copy},canonicalize,iree-codegen-vector-transfer-lowering,iree-llvmcpu-vector-transpose-lowering{lower-vector-transpose-to-avx2=true},canonicalize,iree-llvmcpu-vector-shape-cast-lowering">>> -> !transform.any_param
          transform.annotate %part1 "compilation_info" = %dispatch_1_conv_4x14x14x2x16x3x48_f32_compilation_info : !transform.any_op, !transform.any_param
        }
      }
    }
    // dispatch_4_matmul_like_4x3x16x64_f32
    transform.foreach %3 : !transform.any_op {
    ^bb0(%op135: !transform.any_op):
      transform.sequence %op135 : !transform.any_op failures(suppress) {
      ^bb0(%op137: !transform.any_op):
        transform.sequence %op137 : !transform.any_op failures(propagate) {
        ^bb0(%op139: !transform.any_op):
          %141 = transform.structured.match interface{TilingInterface} in %op139 : (!transform.any_op) -> !transform.any_op
          %142 = transform.num_associations %141 : (!transform.any_op) -> !transform.param<i64>
          %143 = transform.param.constant 3 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %142, %143 : !transform.param<i64>
          %part0, %part1, %part2 = transform.split_handle %141 : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op)
          %146 = transform.structured.match ops{["linalg.fill"]} filter_operand_types = [f32, tensor<4x3x16xf32>] in %part0 : (!transform.any_op) -> !transform.any_op
          %147 = transform.num_associations %146 : (!transform.any_op) -> !transform.param<i64>
          %148 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %147, %148 : !transform.param<i64>
          %150 = transform.structured.match ops{["linalg.generic"]} attributes {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d3)>, affine_map<(d0, d1, d2, d3) -> (d1, d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>]} filter_operand_types = [tensor<4x64xf32>, tensor<3x64x16xf32>, tensor<4x3x16xf32>] in %part1 : (!transform.any_op) -> !transform.any_op
          %151 = transform.num_associations %150 : (!transform.any_op) -> !transform.param<i64>
          %152 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %151, %152 : !transform.param<i64>
          %154 = transform.structured.match ops{["arith.addf"]} in %part1 : (!transform.any_op) -> !transform.any_op
          %155 = transform.num_associations %154 : (!transform.any_op) -> !transform.param<i64>
          %156 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %155, %156 : !transform.param<i64>
          %158 = transform.structured.match ops{["arith.mulf"]} in %part1 : (!transform.any_op) -> !transform.any_op
          %159 = transform.num_associations %158 : (!transform.any_op) -> !transform.param<i64>
          %160 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %159, %160 : !transform.param<i64>
          %162 = transform.structured.match ops{["linalg.yield"]} in %part1 : (!transform.any_op) -> !transform.any_op
          %163 = transform.num_associations %162 : (!transform.any_op) -> !transform.param<i64>
          %164 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %163, %164 : !transform.param<i64>
          %166 = transform.structured.match  in %part1 : (!transform.any_op) -> !transform.any_op
          %167 = transform.num_associations %166 : (!transform.any_op) -> !transform.param<i64>
          %168 = transform.param.constant 4 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %167, %168 : !transform.param<i64>
          %170 = transform.structured.match ops{["linalg.unpack"]} filter_operand_types = [tensor<4x3x16xf32>, tensor<4x40xf32>] in %part2 : (!transform.any_op) -> !transform.any_op
          %171 = transform.num_associations %170 : (!transform.any_op) -> !transform.param<i64>
          %172 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %171, %172 : !transform.param<i64>
          %174 = transform.param.constant "dispatch_4_matmul_like_4x3x16x64_f32" -> !transform.any_param
          transform.annotate %part1 "tilegauge.step" = %174 : !transform.any_op, !transform.any_param
          %dispatch_4_matmul_like_4x3x16x64_f32_compilation_info = transform.param.constant #iree_codegen.compilation_info<
      lowering_config = #iree_cpu.lowering_config<distribution = [4, 1, 16, 0], vector_common_parallel = [4, 1, 16, 0], vector_reduction = [0, 0, 0, 4]>,
      translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>, {enable_loop_peeling}>> -> !transform.any_param
          transform.annotate %part1 "compilation_info" = %dispatch_4_matmul_like_4x3x16x64_f32_compilation_info : !transform.any_op, !transform.any_param
        }
      }
    }
    transform.yield %3 : !transform.any_op
  }
}
