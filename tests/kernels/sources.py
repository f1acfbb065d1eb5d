"""Small programs that stand for a user's own MLIR."""

from pathlib import Path


def write(name, text):
    Path(name).write_text(text)
    return name


def matmul(m=24, n=32, k=40, dtype="f32", function="main"):
    lhs, rhs, out = f"tensor<{m}x{k}x{dtype}>", f"tensor<{k}x{n}x{dtype}>", f"tensor<{m}x{n}x{dtype}>"
    return f"""
func.func @{function}(%a: {lhs}, %b: {rhs}) -> {out} {{
  %zero = arith.constant 0.0 : {dtype}
  %empty = tensor.empty() : {out}
  %zeros = linalg.fill ins(%zero : {dtype}) outs(%empty : {out}) -> {out}
  %c = linalg.matmul ins(%a, %b : {lhs}, {rhs}) outs(%zeros : {out}) -> {out}
  return %c : {out}
}}"""


CONVOLUTION = """
func.func @main(%a: tensor<1x18x18x16xf32>, %b: tensor<3x3x16x32xf32>) -> tensor<1x16x16x32xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<1x16x16x32xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x16x16x32xf32>) -> tensor<1x16x16x32xf32>
  %c = linalg.conv_2d_nhwc_hwcf {dilations = dense<1> : tensor<2xi64>, strides = dense<1> : tensor<2xi64>}
    ins(%a, %b : tensor<1x18x18x16xf32>, tensor<3x3x16x32xf32>) outs(%zeros : tensor<1x16x16x32xf32>)
    -> tensor<1x16x16x32xf32>
  return %c : tensor<1x16x16x32xf32>
}"""

# IREE checks no index, so a large one takes the process down.
GATHER = """
func.func @main(%table: tensor<10xf32>, %ids: tensor<64xi64>) -> tensor<64xf32> {
  %empty = tensor.empty() : tensor<64xf32>
  %out = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
      iterator_types = ["parallel"]}
      ins(%ids : tensor<64xi64>) outs(%empty : tensor<64xf32>) {
  ^bb0(%id: i64, %unused: f32):
    %index = arith.index_cast %id : i64 to index
    %value = tensor.extract %table[%index] : tensor<10xf32>
    linalg.yield %value : f32
  } -> tensor<64xf32>
  return %out : tensor<64xf32>
}"""

# Doubles its input until it is zero, which 1.0 never becomes.
ENDLESS = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %zero = arith.constant 0.0 : f32
  %c0 = arith.constant 0 : index
  %out = scf.while (%now = %x) : (tensor<4xf32>) -> tensor<4xf32> {
    %first = tensor.extract %now[%c0] : tensor<4xf32>
    %go = arith.cmpf one, %first, %zero : f32
    scf.condition(%go) %now : tensor<4xf32>
  } do {
  ^bb0(%now: tensor<4xf32>):
    %next = arith.addf %now, %now : tensor<4xf32>
    scf.yield %next : tensor<4xf32>
  }
  return %out : tensor<4xf32>
}"""

SCALED = """
func.func @scale(%x: tensor<?x2xf32>, %by: f32) -> (tensor<?x2xf32>, f32) {
  %out = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      outs(%x : tensor<?x2xf32>) {
  ^bb0(%value: f32):
    %scaled = arith.mulf %value, %by : f32
    linalg.yield %scaled : f32
  } -> tensor<?x2xf32>
  return %out, %by : tensor<?x2xf32>, f32
}"""
