func.func @main(%lhs: tensor<32x48xi8>, %rhs: tensor<48x64xi8>) -> tensor<32x64xi32> {
  %zero = arith.constant 0 : i32
  %empty = tensor.empty() : tensor<32x64xi32>
  %zeros = linalg.fill ins(%zero : i32) outs(%empty : tensor<32x64xi32>) -> tensor<32x64xi32>
  %product = linalg.matmul ins(%lhs, %rhs : tensor<32x48xi8>, tensor<48x64xi8>) outs(%zeros : tensor<32x64xi32>) -> tensor<32x64xi32>
  return %product : tensor<32x64xi32>
}
