func.func @main(%lhs: tensor<64x256xf32>, %rhs: tensor<256x256xf32>) -> tensor<64x256xf32> {
  %result = flow.dispatch.region -> (tensor<64x256xf32>) {
    %zero = arith.constant 0.0 : f32
    %empty = tensor.empty() : tensor<64x256xf32>
    %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<64x256xf32>) -> tensor<64x256xf32>
    %product = linalg.generic {
        indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>],
        iterator_types = ["parallel", "parallel", "reduction"]}
        ins(%lhs, %rhs : tensor<64x256xf32>, tensor<256x256xf32>) outs(%zeros : tensor<64x256xf32>) attrs = {tilegauge.step = "product"} {
    ^bb0(%x: f32, %x_2: f32, %x_3: f32):
      %mul = arith.mulf %x, %x_2 : f32
      %add = arith.addf %x_3, %mul : f32
      linalg.yield %add : f32
    } -> tensor<64x256xf32>
    flow.return %product : tensor<64x256xf32>
  }
  return %result : tensor<64x256xf32>
}
