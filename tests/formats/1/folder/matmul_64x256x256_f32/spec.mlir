module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%kernel: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {

    %product = transform.structured.match attributes {tilegauge.step = "product"} in %kernel : (!transform.any_op) -> !transform.any_op
    %product_compilation_info = transform.param.constant #iree_codegen.compilation_info<
      lowering_config = #iree_cpu.lowering_config<cache_parallel = [0, 16, 0], distribution = [64, 128, 0], vector_common_parallel = [5, 16, 0], vector_reduction = [0, 0, 1]>,
      translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>, {enable_loop_peeling}>> -> !transform.any_param
    transform.annotate %product "compilation_info" = %product_compilation_info : !transform.any_op, !transform.any_param
    transform.yield %kernel : !transform.any_op
  }
}
