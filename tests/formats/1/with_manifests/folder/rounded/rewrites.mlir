module attributes {transform.with_named_sequence} {
  stream.executable private @rewrite_0_recode_2x32x32xf32 {
    stream.executable.export public @rewrite_0_recode_2x32x32xf32 workgroups() -> (index, index, index) {
      %count = arith.constant 1 : index
      %one = arith.constant 1 : index
      stream.return %count, %one, %one : index, index, index
    }
    builtin.module {
      func.func @rewrite_0_recode_2x32x32xf32(%binding0: !stream.binding, %binding1: !stream.binding) attributes {tilegauge.flops = 0 : i64, tilegauge.bytes = 12288 : i64, translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
        %1 = arith.constant 0 : index
        %buffer0 = stream.binding.subspan %binding0[%1] : !stream.binding -> memref<2048xf32>
        %buffer1 = stream.binding.subspan %binding1[%1] : !stream.binding -> memref<2048xi16>
        %3 = arith.constant 2048 : index
        %4 = arith.constant 32 : index
        scf.for %2 = %1 to %3 step %4 {
          %5 = vector.load %buffer0[%2] : memref<2048xf32>, vector<32xf32>
          %6 = arith.constant dense<1> : vector<32xi32>
          %7 = arith.constant dense<16> : vector<32xi32>
          %8 = arith.constant dense<32767> : vector<32xi32>
          %9 = arith.constant dense<2143289344> : vector<32xi32>
          %10 = "arith.bitcast"(%5) {} : (vector<32xf32>) -> vector<32xi32>
          %11 = arith.cmpf uno, %5, %5 : vector<32xf32>
          %12 = "arith.shrui"(%10, %7) {} : (vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %13 = "arith.andi"(%12, %6) {} : (vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %14 = "arith.addi"(%10, %8) {} : (vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %15 = "arith.addi"(%14, %13) {} : (vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %16 = "arith.select"(%11, %9, %15) {} : (vector<32xi1>, vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %17 = "arith.shrui"(%16, %7) {} : (vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %18 = "arith.trunci"(%17) {} : (vector<32xi32>) -> vector<32xi16>
          vector.store %18, %buffer1[%2] : memref<2048xi16>, vector<32xi16>
        }
        return
      }
    }
  }

  stream.executable private @rewrite_0_panels_32x48 {
    stream.executable.export public @rewrite_0_panels_32x48 workgroups() -> (index, index, index) {
      %count = arith.constant 1 : index
      %one = arith.constant 1 : index
      stream.return %count, %one, %one : index, index, index
    }
    builtin.module {
      func.func @rewrite_0_panels_32x48(%binding0: !stream.binding, %binding1: !stream.binding) attributes {tilegauge.flops = 0 : i64, tilegauge.bytes = 9216 : i64, translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
        %1 = arith.constant 0 : index
        %buffer0 = stream.binding.subspan %binding0[%1] : !stream.binding -> memref<1536xf32>
        %buffer1 = stream.binding.subspan %binding1[%1] : !stream.binding -> memref<1536xi16>
        %3 = arith.constant 48 : index
        %4 = arith.constant 1 : index
        scf.for %2 = %1 to %3 step %4 {
          %5 = arith.constant dense<0> : vector<1xi32>
          %7:1 = scf.for %6 = %1 to %4 step %4 iter_args(%8 = %5) -> (vector<1xi32>) {
            %9 = arith.constant 16 : index
            %11:1 = scf.for %10 = %1 to %9 step %4 iter_args(%12 = %8) -> (vector<1xi32>) {
              %13 = arith.constant 32 : index
              %14 = arith.muli %6, %13 : index
              %15 = arith.constant 2 : index
              %16 = arith.muli %10, %15 : index
              %17 = arith.addi %14, %16 : index
              %18 = arith.muli %17, %3 : index
              %19 = arith.addi %2, %18 : index
              %20 = vector.load %buffer0[%19] : memref<1536xf32>, vector<1xf32>
              %21 = arith.constant dense<1> : vector<1xi32>
              %22 = arith.constant dense<16> : vector<1xi32>
              %23 = arith.constant dense<32767> : vector<1xi32>
              %24 = arith.constant dense<2143289344> : vector<1xi32>
              %25 = "arith.bitcast"(%20) {} : (vector<1xf32>) -> vector<1xi32>
              %26 = arith.cmpf uno, %20, %20 : vector<1xf32>
              %27 = "arith.shrui"(%25, %22) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %28 = "arith.andi"(%27, %21) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %29 = "arith.addi"(%25, %23) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %30 = "arith.addi"(%29, %28) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %31 = "arith.select"(%26, %24, %30) {} : (vector<1xi1>, vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %32 = "arith.shrui"(%31, %22) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %33 = "arith.trunci"(%32) {} : (vector<1xi32>) -> vector<1xi16>
              %34 = arith.addi %17, %4 : index
              %35 = arith.muli %34, %3 : index
              %36 = arith.addi %2, %35 : index
              %37 = vector.load %buffer0[%36] : memref<1536xf32>, vector<1xf32>
              %38 = "arith.bitcast"(%37) {} : (vector<1xf32>) -> vector<1xi32>
              %39 = arith.cmpf uno, %37, %37 : vector<1xf32>
              %40 = "arith.shrui"(%38, %22) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %41 = "arith.andi"(%40, %21) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %42 = "arith.addi"(%38, %23) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %43 = "arith.addi"(%42, %41) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %44 = "arith.select"(%39, %24, %43) {} : (vector<1xi1>, vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %45 = "arith.shrui"(%44, %22) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %46 = "arith.trunci"(%45) {} : (vector<1xi32>) -> vector<1xi16>
              %47 = arith.muli %6, %9 : index
              %48 = arith.addi %47, %10 : index
              %49 = arith.constant 96 : index
              %50 = arith.muli %48, %49 : index
              %51 = arith.muli %2, %15 : index
              %52 = arith.addi %50, %51 : index
              %53 = vector.shuffle %33, %46 [0, 1] : vector<1xi16>, vector<1xi16>
              vector.store %53, %buffer1[%52] : memref<1536xi16>, vector<2xi16>
              %54 = "arith.extsi"(%33) {} : (vector<1xi16>) -> vector<1xi32>
              %55 = "arith.addi"(%54, %12) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %56 = "arith.extsi"(%46) {} : (vector<1xi16>) -> vector<1xi32>
              %57 = "arith.addi"(%56, %55) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              scf.yield %57 : vector<1xi32>
            }
            scf.yield %11#0 : vector<1xi32>
          }
        }
        return
      }
    }
  }

  stream.executable private @rewrite_0_vdpbf16ps_64x48x32 {
    stream.executable.export public @rewrite_0_vdpbf16ps_64x48x32 workgroups() -> (index, index, index) {
      %count = arith.constant 2 : index
      %one = arith.constant 1 : index
      stream.return %count, %one, %one : index, index, index
    }
    builtin.module {
      func.func @rewrite_0_vdpbf16ps_64x48x32(%binding0: !stream.binding, %binding1: !stream.binding, %binding2: !stream.binding) attributes {tilegauge.flops = 196608 : i64, tilegauge.bytes = 19456 : i64, translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
        %1 = arith.constant 0 : index
        %buffer0 = stream.binding.subspan %binding0[%1] : !stream.binding -> memref<2048xi16>
        %buffer1 = stream.binding.subspan %binding1[%1] : !stream.binding -> memref<1536xi16>
        %buffer2 = stream.binding.subspan %binding2[%1] : !stream.binding -> memref<3072xf32>
        %2 = stream.dispatch.workgroup.id[0] : index
        %3 = arith.constant 2 : index
        %4 = arith.divui %2, %3 : index
        %5 = arith.remui %2, %3 : index
        %6 = arith.constant 32 : index
        %7 = arith.muli %5, %6 : index
        %8 = arith.addi %7, %6 : index
        %9 = arith.constant 64 : index
        %10 = arith.minui %8, %9 : index
        %11 = "memref.alloca"() <{alignment = 64 : i64, operandSegmentSizes = array<i32: 0, 0>}> : () -> memref<384xf32>
        %12 = arith.constant 1536 : index
        %13 = arith.muli %4, %12 : index
        %14 = arith.addi %13, %12 : index
        %16 = arith.constant 8 : index
        scf.for %15 = %7 to %10 step %16 {
          %17 = arith.subi %15, %7 : index
          %18 = arith.divui %17, %16 : index
          %19 = arith.muli %15, %6 : index
          %20 = arith.constant 1 : index
          %21 = arith.addi %15, %20 : index
          %22 = arith.muli %21, %6 : index
          %23 = arith.addi %15, %3 : index
          %24 = arith.muli %23, %6 : index
          %25 = arith.constant 3 : index
          %26 = arith.addi %15, %25 : index
          %27 = arith.muli %26, %6 : index
          %28 = arith.constant 4 : index
          %29 = arith.addi %15, %28 : index
          %30 = arith.muli %29, %6 : index
          %31 = arith.constant 5 : index
          %32 = arith.addi %15, %31 : index
          %33 = arith.muli %32, %6 : index
          %34 = arith.constant 6 : index
          %35 = arith.addi %15, %34 : index
          %36 = arith.muli %35, %6 : index
          %37 = arith.constant 7 : index
          %38 = arith.addi %15, %37 : index
          %39 = arith.muli %38, %6 : index
          %40 = arith.constant 16 : index
          %41 = arith.muli %18, %40 : index
          %42 = arith.constant dense<0.0> : vector<16xf32>
          %44:24 = scf.for %43 = %1 to %40 step %3 iter_args(%45 = %42, %46 = %42, %47 = %42, %48 = %42, %49 = %42, %50 = %42, %51 = %42, %52 = %42, %53 = %42, %54 = %42, %55 = %42, %56 = %42, %57 = %42, %58 = %42, %59 = %42, %60 = %42, %61 = %42, %62 = %42, %63 = %42, %64 = %42, %65 = %42, %66 = %42, %67 = %42, %68 = %42) -> (vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>) {
            %69 = arith.addi %41, %43 : index
            %70 = arith.constant 768 : index
            %71 = arith.muli %69, %70 : index
            %72 = arith.constant 1024 : index
            %73 = arith.divui %71, %72 : index
            %74 = arith.muli %73, %6 : index
            %75 = arith.addi %14, %74 : index
            memref.prefetch %buffer1[%75], read, locality<2>, data : memref<1536xi16>
            %76 = arith.addi %73, %20 : index
            %77 = arith.muli %76, %6 : index
            %78 = arith.addi %14, %77 : index
            memref.prefetch %buffer1[%78], read, locality<2>, data : memref<1536xi16>
            %79 = arith.muli %43, %3 : index
            %80 = arith.addi %19, %79 : index
            %81 = arith.addi %22, %79 : index
            %82 = arith.addi %24, %79 : index
            %83 = arith.addi %27, %79 : index
            %84 = arith.addi %30, %79 : index
            %85 = arith.addi %33, %79 : index
            %86 = arith.addi %36, %79 : index
            %87 = arith.addi %39, %79 : index
            %88 = arith.constant 96 : index
            %89 = arith.muli %43, %88 : index
            %90 = arith.addi %13, %89 : index
            %91 = vector.load %buffer1[%90] : memref<1536xi16>, vector<32xi16>
            %92 = arith.addi %90, %6 : index
            %93 = vector.load %buffer1[%92] : memref<1536xi16>, vector<32xi16>
            %94 = arith.addi %90, %9 : index
            %95 = vector.load %buffer1[%94] : memref<1536xi16>, vector<32xi16>
            %96 = vector.load %buffer0[%80] : memref<2048xi16>, vector<2xi16>
            %97 = llvm.bitcast %96 : vector<2xi16> to vector<1xi32>
            %98 = vector.shuffle %97, %97 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %99 = llvm.bitcast %98 : vector<16xi32> to vector<32xi16>
            %100 = llvm.bitcast %99 : vector<32xi16> to vector<32xbf16>
            %101 = llvm.bitcast %91 : vector<32xi16> to vector<32xbf16>
            %102 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%45, %100, %101) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %103 = llvm.bitcast %93 : vector<32xi16> to vector<32xbf16>
            %104 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%46, %100, %103) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %105 = llvm.bitcast %95 : vector<32xi16> to vector<32xbf16>
            %106 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%47, %100, %105) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %107 = vector.load %buffer0[%81] : memref<2048xi16>, vector<2xi16>
            %108 = llvm.bitcast %107 : vector<2xi16> to vector<1xi32>
            %109 = vector.shuffle %108, %108 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %110 = llvm.bitcast %109 : vector<16xi32> to vector<32xi16>
            %111 = llvm.bitcast %110 : vector<32xi16> to vector<32xbf16>
            %112 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%48, %111, %101) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %113 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%49, %111, %103) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %114 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%50, %111, %105) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %115 = vector.load %buffer0[%82] : memref<2048xi16>, vector<2xi16>
            %116 = llvm.bitcast %115 : vector<2xi16> to vector<1xi32>
            %117 = vector.shuffle %116, %116 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %118 = llvm.bitcast %117 : vector<16xi32> to vector<32xi16>
            %119 = llvm.bitcast %118 : vector<32xi16> to vector<32xbf16>
            %120 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%51, %119, %101) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %121 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%52, %119, %103) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %122 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%53, %119, %105) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %123 = vector.load %buffer0[%83] : memref<2048xi16>, vector<2xi16>
            %124 = llvm.bitcast %123 : vector<2xi16> to vector<1xi32>
            %125 = vector.shuffle %124, %124 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %126 = llvm.bitcast %125 : vector<16xi32> to vector<32xi16>
            %127 = llvm.bitcast %126 : vector<32xi16> to vector<32xbf16>
            %128 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%54, %127, %101) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %129 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%55, %127, %103) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %130 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%56, %127, %105) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %131 = vector.load %buffer0[%84] : memref<2048xi16>, vector<2xi16>
            %132 = llvm.bitcast %131 : vector<2xi16> to vector<1xi32>
            %133 = vector.shuffle %132, %132 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %134 = llvm.bitcast %133 : vector<16xi32> to vector<32xi16>
            %135 = llvm.bitcast %134 : vector<32xi16> to vector<32xbf16>
            %136 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%57, %135, %101) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %137 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%58, %135, %103) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %138 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%59, %135, %105) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %139 = vector.load %buffer0[%85] : memref<2048xi16>, vector<2xi16>
            %140 = llvm.bitcast %139 : vector<2xi16> to vector<1xi32>
            %141 = vector.shuffle %140, %140 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %142 = llvm.bitcast %141 : vector<16xi32> to vector<32xi16>
            %143 = llvm.bitcast %142 : vector<32xi16> to vector<32xbf16>
            %144 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%60, %143, %101) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %145 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%61, %143, %103) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %146 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%62, %143, %105) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %147 = vector.load %buffer0[%86] : memref<2048xi16>, vector<2xi16>
            %148 = llvm.bitcast %147 : vector<2xi16> to vector<1xi32>
            %149 = vector.shuffle %148, %148 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %150 = llvm.bitcast %149 : vector<16xi32> to vector<32xi16>
            %151 = llvm.bitcast %150 : vector<32xi16> to vector<32xbf16>
            %152 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%63, %151, %101) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %153 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%64, %151, %103) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %154 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%65, %151, %105) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %155 = vector.load %buffer0[%87] : memref<2048xi16>, vector<2xi16>
            %156 = llvm.bitcast %155 : vector<2xi16> to vector<1xi32>
            %157 = vector.shuffle %156, %156 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %158 = llvm.bitcast %157 : vector<16xi32> to vector<32xi16>
            %159 = llvm.bitcast %158 : vector<32xi16> to vector<32xbf16>
            %160 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%66, %159, %101) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %161 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%67, %159, %103) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %162 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%68, %159, %105) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %163 = arith.addi %80, %3 : index
            %164 = arith.addi %81, %3 : index
            %165 = arith.addi %82, %3 : index
            %166 = arith.addi %83, %3 : index
            %167 = arith.addi %84, %3 : index
            %168 = arith.addi %85, %3 : index
            %169 = arith.addi %86, %3 : index
            %170 = arith.addi %87, %3 : index
            %171 = arith.addi %90, %88 : index
            %172 = vector.load %buffer1[%171] : memref<1536xi16>, vector<32xi16>
            %173 = arith.constant 128 : index
            %174 = arith.addi %90, %173 : index
            %175 = vector.load %buffer1[%174] : memref<1536xi16>, vector<32xi16>
            %176 = arith.constant 160 : index
            %177 = arith.addi %90, %176 : index
            %178 = vector.load %buffer1[%177] : memref<1536xi16>, vector<32xi16>
            %179 = vector.load %buffer0[%163] : memref<2048xi16>, vector<2xi16>
            %180 = llvm.bitcast %179 : vector<2xi16> to vector<1xi32>
            %181 = vector.shuffle %180, %180 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %182 = llvm.bitcast %181 : vector<16xi32> to vector<32xi16>
            %183 = llvm.bitcast %182 : vector<32xi16> to vector<32xbf16>
            %184 = llvm.bitcast %172 : vector<32xi16> to vector<32xbf16>
            %185 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%102, %183, %184) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %186 = llvm.bitcast %175 : vector<32xi16> to vector<32xbf16>
            %187 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%104, %183, %186) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %188 = llvm.bitcast %178 : vector<32xi16> to vector<32xbf16>
            %189 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%106, %183, %188) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %190 = vector.load %buffer0[%164] : memref<2048xi16>, vector<2xi16>
            %191 = llvm.bitcast %190 : vector<2xi16> to vector<1xi32>
            %192 = vector.shuffle %191, %191 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %193 = llvm.bitcast %192 : vector<16xi32> to vector<32xi16>
            %194 = llvm.bitcast %193 : vector<32xi16> to vector<32xbf16>
            %195 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%112, %194, %184) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %196 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%113, %194, %186) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %197 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%114, %194, %188) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %198 = vector.load %buffer0[%165] : memref<2048xi16>, vector<2xi16>
            %199 = llvm.bitcast %198 : vector<2xi16> to vector<1xi32>
            %200 = vector.shuffle %199, %199 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %201 = llvm.bitcast %200 : vector<16xi32> to vector<32xi16>
            %202 = llvm.bitcast %201 : vector<32xi16> to vector<32xbf16>
            %203 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%120, %202, %184) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %204 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%121, %202, %186) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %205 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%122, %202, %188) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %206 = vector.load %buffer0[%166] : memref<2048xi16>, vector<2xi16>
            %207 = llvm.bitcast %206 : vector<2xi16> to vector<1xi32>
            %208 = vector.shuffle %207, %207 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %209 = llvm.bitcast %208 : vector<16xi32> to vector<32xi16>
            %210 = llvm.bitcast %209 : vector<32xi16> to vector<32xbf16>
            %211 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%128, %210, %184) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %212 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%129, %210, %186) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %213 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%130, %210, %188) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %214 = vector.load %buffer0[%167] : memref<2048xi16>, vector<2xi16>
            %215 = llvm.bitcast %214 : vector<2xi16> to vector<1xi32>
            %216 = vector.shuffle %215, %215 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %217 = llvm.bitcast %216 : vector<16xi32> to vector<32xi16>
            %218 = llvm.bitcast %217 : vector<32xi16> to vector<32xbf16>
            %219 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%136, %218, %184) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %220 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%137, %218, %186) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %221 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%138, %218, %188) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %222 = vector.load %buffer0[%168] : memref<2048xi16>, vector<2xi16>
            %223 = llvm.bitcast %222 : vector<2xi16> to vector<1xi32>
            %224 = vector.shuffle %223, %223 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %225 = llvm.bitcast %224 : vector<16xi32> to vector<32xi16>
            %226 = llvm.bitcast %225 : vector<32xi16> to vector<32xbf16>
            %227 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%144, %226, %184) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %228 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%145, %226, %186) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %229 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%146, %226, %188) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %230 = vector.load %buffer0[%169] : memref<2048xi16>, vector<2xi16>
            %231 = llvm.bitcast %230 : vector<2xi16> to vector<1xi32>
            %232 = vector.shuffle %231, %231 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %233 = llvm.bitcast %232 : vector<16xi32> to vector<32xi16>
            %234 = llvm.bitcast %233 : vector<32xi16> to vector<32xbf16>
            %235 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%152, %234, %184) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %236 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%153, %234, %186) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %237 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%154, %234, %188) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %238 = vector.load %buffer0[%170] : memref<2048xi16>, vector<2xi16>
            %239 = llvm.bitcast %238 : vector<2xi16> to vector<1xi32>
            %240 = vector.shuffle %239, %239 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %241 = llvm.bitcast %240 : vector<16xi32> to vector<32xi16>
            %242 = llvm.bitcast %241 : vector<32xi16> to vector<32xbf16>
            %243 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%160, %242, %184) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %244 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%161, %242, %186) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %245 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%162, %242, %188) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            scf.yield %185, %187, %189, %195, %196, %197, %203, %204, %205, %211, %212, %213, %219, %220, %221, %227, %228, %229, %235, %236, %237, %243, %244, %245 : vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>
          }
          vector.store %44#0, %11[%1] : memref<384xf32>, vector<16xf32>
          vector.store %44#1, %11[%40] : memref<384xf32>, vector<16xf32>
          vector.store %44#2, %11[%6] : memref<384xf32>, vector<16xf32>
          %246 = arith.constant 48 : index
          vector.store %44#3, %11[%246] : memref<384xf32>, vector<16xf32>
          vector.store %44#4, %11[%9] : memref<384xf32>, vector<16xf32>
          %247 = arith.constant 80 : index
          vector.store %44#5, %11[%247] : memref<384xf32>, vector<16xf32>
          %248 = arith.constant 96 : index
          vector.store %44#6, %11[%248] : memref<384xf32>, vector<16xf32>
          %249 = arith.constant 112 : index
          vector.store %44#7, %11[%249] : memref<384xf32>, vector<16xf32>
          %250 = arith.constant 128 : index
          vector.store %44#8, %11[%250] : memref<384xf32>, vector<16xf32>
          %251 = arith.constant 144 : index
          vector.store %44#9, %11[%251] : memref<384xf32>, vector<16xf32>
          %252 = arith.constant 160 : index
          vector.store %44#10, %11[%252] : memref<384xf32>, vector<16xf32>
          %253 = arith.constant 176 : index
          vector.store %44#11, %11[%253] : memref<384xf32>, vector<16xf32>
          %254 = arith.constant 192 : index
          vector.store %44#12, %11[%254] : memref<384xf32>, vector<16xf32>
          %255 = arith.constant 208 : index
          vector.store %44#13, %11[%255] : memref<384xf32>, vector<16xf32>
          %256 = arith.constant 224 : index
          vector.store %44#14, %11[%256] : memref<384xf32>, vector<16xf32>
          %257 = arith.constant 240 : index
          vector.store %44#15, %11[%257] : memref<384xf32>, vector<16xf32>
          %258 = arith.constant 256 : index
          vector.store %44#16, %11[%258] : memref<384xf32>, vector<16xf32>
          %259 = arith.constant 272 : index
          vector.store %44#17, %11[%259] : memref<384xf32>, vector<16xf32>
          %260 = arith.constant 288 : index
          vector.store %44#18, %11[%260] : memref<384xf32>, vector<16xf32>
          %261 = arith.constant 304 : index
          vector.store %44#19, %11[%261] : memref<384xf32>, vector<16xf32>
          %262 = arith.constant 320 : index
          vector.store %44#20, %11[%262] : memref<384xf32>, vector<16xf32>
          %263 = arith.constant 336 : index
          vector.store %44#21, %11[%263] : memref<384xf32>, vector<16xf32>
          %264 = arith.constant 352 : index
          vector.store %44#22, %11[%264] : memref<384xf32>, vector<16xf32>
          %265 = arith.constant 368 : index
          vector.store %44#23, %11[%265] : memref<384xf32>, vector<16xf32>
          %266 = arith.addi %15, %16 : index
          %267 = arith.minui %266, %9 : index
          scf.for %268 = %15 to %267 step %20 {
            %269 = arith.subi %268, %15 : index
            %270 = arith.muli %269, %246 : index
            %271 = vector.load %11[%270] : memref<384xf32>, vector<32xf32>
            %272 = arith.constant dense<0.000000e+00> : vector<32xf32>
            %273 = "arith.cmpf"(%271, %272) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<32xf32>, vector<32xf32>) -> vector<32xi1>
            %274 = "arith.select"(%273, %271, %272) {} : (vector<32xi1>, vector<32xf32>, vector<32xf32>) -> vector<32xf32>
            %275 = arith.muli %268, %246 : index
            vector.store %274, %buffer2[%275] : memref<3072xf32>, vector<32xf32>
          }
          scf.for %276 = %15 to %267 step %20 {
            %277 = arith.subi %276, %15 : index
            %278 = arith.muli %277, %246 : index
            %279 = arith.addi %278, %6 : index
            %280 = vector.load %11[%279] : memref<384xf32>, vector<16xf32>
            %281 = arith.constant dense<0.000000e+00> : vector<16xf32>
            %282 = "arith.cmpf"(%280, %281) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<16xf32>, vector<16xf32>) -> vector<16xi1>
            %283 = "arith.select"(%282, %280, %281) {} : (vector<16xi1>, vector<16xf32>, vector<16xf32>) -> vector<16xf32>
            %284 = arith.muli %276, %246 : index
            %285 = arith.addi %284, %6 : index
            vector.store %283, %buffer2[%285] : memref<3072xf32>, vector<16xf32>
          }
        }
        return
      }
    }
  }

  // batch_matmul 2x32x32xf32 2x32x48xf32, as bf16
  util.func private @rewrite_0(%lhs: tensor<2x32x32xf32>, %rhs: tensor<32x48xf32>) -> tensor<2x32x48xf32> {
    %result = flow.dispatch @rewrite_0_recode_2x32x32xf32::@rewrite_0_recode_2x32x32xf32(%lhs) : (tensor<2x32x32xf32>) -> (tensor<2x32x32xi16>) loc("tilegauge.rewrite:rewrite_0")
    %result_2 = flow.dispatch @rewrite_0_panels_32x48::@rewrite_0_panels_32x48(%rhs) : (tensor<32x48xf32>) -> (tensor<1x1x1536xi16>) loc("tilegauge.rewrite:rewrite_0")
    %result_3 = flow.dispatch @rewrite_0_vdpbf16ps_64x48x32::@rewrite_0_vdpbf16ps_64x48x32(%result, %result_2) : (tensor<2x32x32xi16>, tensor<1x1x1536xi16>) -> (tensor<2x32x48xf32>) loc("tilegauge.rewrite:rewrite_0")
    util.return %result_3 : tensor<2x32x48xf32>
  }

  stream.executable private @rewrite_1_recode_2x32x48xf32 {
    stream.executable.export public @rewrite_1_recode_2x32x48xf32 workgroups() -> (index, index, index) {
      %count = arith.constant 1 : index
      %one = arith.constant 1 : index
      stream.return %count, %one, %one : index, index, index
    }
    builtin.module {
      func.func @rewrite_1_recode_2x32x48xf32(%binding0: !stream.binding, %binding1: !stream.binding) attributes {tilegauge.flops = 0 : i64, tilegauge.bytes = 18432 : i64, translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
        %1 = arith.constant 0 : index
        %buffer0 = stream.binding.subspan %binding0[%1] : !stream.binding -> memref<3072xf32>
        %buffer1 = stream.binding.subspan %binding1[%1] : !stream.binding -> memref<3072xi16>
        %3 = arith.constant 3072 : index
        %4 = arith.constant 32 : index
        scf.for %2 = %1 to %3 step %4 {
          %5 = vector.load %buffer0[%2] : memref<3072xf32>, vector<32xf32>
          %6 = arith.constant dense<1> : vector<32xi32>
          %7 = arith.constant dense<16> : vector<32xi32>
          %8 = arith.constant dense<32767> : vector<32xi32>
          %9 = arith.constant dense<2143289344> : vector<32xi32>
          %10 = "arith.bitcast"(%5) {} : (vector<32xf32>) -> vector<32xi32>
          %11 = arith.cmpf uno, %5, %5 : vector<32xf32>
          %12 = "arith.shrui"(%10, %7) {} : (vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %13 = "arith.andi"(%12, %6) {} : (vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %14 = "arith.addi"(%10, %8) {} : (vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %15 = "arith.addi"(%14, %13) {} : (vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %16 = "arith.select"(%11, %9, %15) {} : (vector<32xi1>, vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %17 = "arith.shrui"(%16, %7) {} : (vector<32xi32>, vector<32xi32>) -> vector<32xi32>
          %18 = "arith.trunci"(%17) {} : (vector<32xi32>) -> vector<32xi16>
          vector.store %18, %buffer1[%2] : memref<3072xi16>, vector<32xi16>
        }
        return
      }
    }
  }

  stream.executable private @rewrite_1_panels_48x16 {
    stream.executable.export public @rewrite_1_panels_48x16 workgroups() -> (index, index, index) {
      %count = arith.constant 1 : index
      %one = arith.constant 1 : index
      stream.return %count, %one, %one : index, index, index
    }
    builtin.module {
      func.func @rewrite_1_panels_48x16(%binding0: !stream.binding, %binding1: !stream.binding) attributes {tilegauge.flops = 0 : i64, tilegauge.bytes = 4608 : i64, translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
        %1 = arith.constant 0 : index
        %buffer0 = stream.binding.subspan %binding0[%1] : !stream.binding -> memref<768xf32>
        %buffer1 = stream.binding.subspan %binding1[%1] : !stream.binding -> memref<768xi16>
        %3 = arith.constant 16 : index
        %4 = arith.constant 1 : index
        scf.for %2 = %1 to %3 step %4 {
          %5 = arith.constant dense<0> : vector<1xi32>
          %7:1 = scf.for %6 = %1 to %4 step %4 iter_args(%8 = %5) -> (vector<1xi32>) {
            %9 = arith.constant 24 : index
            %11:1 = scf.for %10 = %1 to %9 step %4 iter_args(%12 = %8) -> (vector<1xi32>) {
              %13 = arith.constant 48 : index
              %14 = arith.muli %6, %13 : index
              %15 = arith.constant 2 : index
              %16 = arith.muli %10, %15 : index
              %17 = arith.addi %14, %16 : index
              %18 = arith.muli %17, %3 : index
              %19 = arith.addi %2, %18 : index
              %20 = vector.load %buffer0[%19] : memref<768xf32>, vector<1xf32>
              %21 = arith.constant dense<1> : vector<1xi32>
              %22 = arith.constant dense<16> : vector<1xi32>
              %23 = arith.constant dense<32767> : vector<1xi32>
              %24 = arith.constant dense<2143289344> : vector<1xi32>
              %25 = "arith.bitcast"(%20) {} : (vector<1xf32>) -> vector<1xi32>
              %26 = arith.cmpf uno, %20, %20 : vector<1xf32>
              %27 = "arith.shrui"(%25, %22) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %28 = "arith.andi"(%27, %21) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %29 = "arith.addi"(%25, %23) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %30 = "arith.addi"(%29, %28) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %31 = "arith.select"(%26, %24, %30) {} : (vector<1xi1>, vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %32 = "arith.shrui"(%31, %22) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %33 = "arith.trunci"(%32) {} : (vector<1xi32>) -> vector<1xi16>
              %34 = arith.addi %17, %4 : index
              %35 = arith.muli %34, %3 : index
              %36 = arith.addi %2, %35 : index
              %37 = vector.load %buffer0[%36] : memref<768xf32>, vector<1xf32>
              %38 = "arith.bitcast"(%37) {} : (vector<1xf32>) -> vector<1xi32>
              %39 = arith.cmpf uno, %37, %37 : vector<1xf32>
              %40 = "arith.shrui"(%38, %22) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %41 = "arith.andi"(%40, %21) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %42 = "arith.addi"(%38, %23) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %43 = "arith.addi"(%42, %41) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %44 = "arith.select"(%39, %24, %43) {} : (vector<1xi1>, vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %45 = "arith.shrui"(%44, %22) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %46 = "arith.trunci"(%45) {} : (vector<1xi32>) -> vector<1xi16>
              %47 = arith.muli %6, %9 : index
              %48 = arith.addi %47, %10 : index
              %49 = arith.constant 32 : index
              %50 = arith.muli %48, %49 : index
              %51 = arith.muli %2, %15 : index
              %52 = arith.addi %50, %51 : index
              %53 = vector.shuffle %33, %46 [0, 1] : vector<1xi16>, vector<1xi16>
              vector.store %53, %buffer1[%52] : memref<768xi16>, vector<2xi16>
              %54 = "arith.extsi"(%33) {} : (vector<1xi16>) -> vector<1xi32>
              %55 = "arith.addi"(%54, %12) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              %56 = "arith.extsi"(%46) {} : (vector<1xi16>) -> vector<1xi32>
              %57 = "arith.addi"(%56, %55) {} : (vector<1xi32>, vector<1xi32>) -> vector<1xi32>
              scf.yield %57 : vector<1xi32>
            }
            scf.yield %11#0 : vector<1xi32>
          }
        }
        return
      }
    }
  }

  stream.executable private @rewrite_1_vdpbf16ps_64x16x48 {
    stream.executable.export public @rewrite_1_vdpbf16ps_64x16x48 workgroups() -> (index, index, index) {
      %count = arith.constant 2 : index
      %one = arith.constant 1 : index
      stream.return %count, %one, %one : index, index, index
    }
    builtin.module {
      func.func @rewrite_1_vdpbf16ps_64x16x48(%binding0: !stream.binding, %binding1: !stream.binding, %binding2: !stream.binding) attributes {tilegauge.flops = 98304 : i64, tilegauge.bytes = 11776 : i64, translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
        %1 = arith.constant 0 : index
        %buffer0 = stream.binding.subspan %binding0[%1] : !stream.binding -> memref<3072xi16>
        %buffer1 = stream.binding.subspan %binding1[%1] : !stream.binding -> memref<768xi16>
        %buffer2 = stream.binding.subspan %binding2[%1] : !stream.binding -> memref<1024xf32>
        %2 = stream.dispatch.workgroup.id[0] : index
        %3 = arith.constant 2 : index
        %4 = arith.divui %2, %3 : index
        %5 = arith.remui %2, %3 : index
        %6 = arith.constant 32 : index
        %7 = arith.muli %5, %6 : index
        %8 = arith.addi %7, %6 : index
        %9 = arith.constant 64 : index
        %10 = arith.minui %8, %9 : index
        %11 = "memref.alloca"() <{alignment = 64 : i64, operandSegmentSizes = array<i32: 0, 0>}> : () -> memref<128xf32>
        %12 = arith.constant 768 : index
        %13 = arith.muli %4, %12 : index
        %14 = arith.addi %13, %12 : index
        %16 = arith.constant 8 : index
        scf.for %15 = %7 to %10 step %16 {
          %17 = arith.subi %15, %7 : index
          %18 = arith.divui %17, %16 : index
          %19 = arith.constant 48 : index
          %20 = arith.muli %15, %19 : index
          %21 = arith.constant 1 : index
          %22 = arith.addi %15, %21 : index
          %23 = arith.muli %22, %19 : index
          %24 = arith.addi %15, %3 : index
          %25 = arith.muli %24, %19 : index
          %26 = arith.constant 3 : index
          %27 = arith.addi %15, %26 : index
          %28 = arith.muli %27, %19 : index
          %29 = arith.constant 4 : index
          %30 = arith.addi %15, %29 : index
          %31 = arith.muli %30, %19 : index
          %32 = arith.constant 5 : index
          %33 = arith.addi %15, %32 : index
          %34 = arith.muli %33, %19 : index
          %35 = arith.constant 6 : index
          %36 = arith.addi %15, %35 : index
          %37 = arith.muli %36, %19 : index
          %38 = arith.constant 7 : index
          %39 = arith.addi %15, %38 : index
          %40 = arith.muli %39, %19 : index
          %41 = arith.constant 24 : index
          %42 = arith.muli %18, %41 : index
          %43 = arith.constant dense<0.0> : vector<16xf32>
          %45:8 = scf.for %44 = %1 to %41 step %35 iter_args(%46 = %43, %47 = %43, %48 = %43, %49 = %43, %50 = %43, %51 = %43, %52 = %43, %53 = %43) -> (vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>) {
            %54 = arith.addi %42, %44 : index
            %55 = arith.constant 256 : index
            %56 = arith.muli %54, %55 : index
            %57 = arith.constant 1024 : index
            %58 = arith.divui %56, %57 : index
            %59 = arith.muli %58, %6 : index
            %60 = arith.addi %14, %59 : index
            memref.prefetch %buffer1[%60], read, locality<2>, data : memref<768xi16>
            %61 = arith.addi %58, %21 : index
            %62 = arith.muli %61, %6 : index
            %63 = arith.addi %14, %62 : index
            memref.prefetch %buffer1[%63], read, locality<2>, data : memref<768xi16>
            %64 = arith.muli %44, %3 : index
            %65 = arith.addi %20, %64 : index
            %66 = arith.addi %23, %64 : index
            %67 = arith.addi %25, %64 : index
            %68 = arith.addi %28, %64 : index
            %69 = arith.addi %31, %64 : index
            %70 = arith.addi %34, %64 : index
            %71 = arith.addi %37, %64 : index
            %72 = arith.addi %40, %64 : index
            %73 = arith.muli %44, %6 : index
            %74 = arith.addi %13, %73 : index
            %75 = vector.load %buffer1[%74] : memref<768xi16>, vector<32xi16>
            %76 = vector.load %buffer0[%65] : memref<3072xi16>, vector<2xi16>
            %77 = llvm.bitcast %76 : vector<2xi16> to vector<1xi32>
            %78 = vector.shuffle %77, %77 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %79 = llvm.bitcast %78 : vector<16xi32> to vector<32xi16>
            %80 = llvm.bitcast %79 : vector<32xi16> to vector<32xbf16>
            %81 = llvm.bitcast %75 : vector<32xi16> to vector<32xbf16>
            %82 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%46, %80, %81) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %83 = vector.load %buffer0[%66] : memref<3072xi16>, vector<2xi16>
            %84 = llvm.bitcast %83 : vector<2xi16> to vector<1xi32>
            %85 = vector.shuffle %84, %84 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %86 = llvm.bitcast %85 : vector<16xi32> to vector<32xi16>
            %87 = llvm.bitcast %86 : vector<32xi16> to vector<32xbf16>
            %88 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%47, %87, %81) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %89 = vector.load %buffer0[%67] : memref<3072xi16>, vector<2xi16>
            %90 = llvm.bitcast %89 : vector<2xi16> to vector<1xi32>
            %91 = vector.shuffle %90, %90 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %92 = llvm.bitcast %91 : vector<16xi32> to vector<32xi16>
            %93 = llvm.bitcast %92 : vector<32xi16> to vector<32xbf16>
            %94 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%48, %93, %81) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %95 = vector.load %buffer0[%68] : memref<3072xi16>, vector<2xi16>
            %96 = llvm.bitcast %95 : vector<2xi16> to vector<1xi32>
            %97 = vector.shuffle %96, %96 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %98 = llvm.bitcast %97 : vector<16xi32> to vector<32xi16>
            %99 = llvm.bitcast %98 : vector<32xi16> to vector<32xbf16>
            %100 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%49, %99, %81) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %101 = vector.load %buffer0[%69] : memref<3072xi16>, vector<2xi16>
            %102 = llvm.bitcast %101 : vector<2xi16> to vector<1xi32>
            %103 = vector.shuffle %102, %102 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %104 = llvm.bitcast %103 : vector<16xi32> to vector<32xi16>
            %105 = llvm.bitcast %104 : vector<32xi16> to vector<32xbf16>
            %106 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%50, %105, %81) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %107 = vector.load %buffer0[%70] : memref<3072xi16>, vector<2xi16>
            %108 = llvm.bitcast %107 : vector<2xi16> to vector<1xi32>
            %109 = vector.shuffle %108, %108 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %110 = llvm.bitcast %109 : vector<16xi32> to vector<32xi16>
            %111 = llvm.bitcast %110 : vector<32xi16> to vector<32xbf16>
            %112 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%51, %111, %81) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %113 = vector.load %buffer0[%71] : memref<3072xi16>, vector<2xi16>
            %114 = llvm.bitcast %113 : vector<2xi16> to vector<1xi32>
            %115 = vector.shuffle %114, %114 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %116 = llvm.bitcast %115 : vector<16xi32> to vector<32xi16>
            %117 = llvm.bitcast %116 : vector<32xi16> to vector<32xbf16>
            %118 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%52, %117, %81) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %119 = vector.load %buffer0[%72] : memref<3072xi16>, vector<2xi16>
            %120 = llvm.bitcast %119 : vector<2xi16> to vector<1xi32>
            %121 = vector.shuffle %120, %120 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %122 = llvm.bitcast %121 : vector<16xi32> to vector<32xi16>
            %123 = llvm.bitcast %122 : vector<32xi16> to vector<32xbf16>
            %124 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%53, %123, %81) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %125 = arith.addi %65, %3 : index
            %126 = arith.addi %66, %3 : index
            %127 = arith.addi %67, %3 : index
            %128 = arith.addi %68, %3 : index
            %129 = arith.addi %69, %3 : index
            %130 = arith.addi %70, %3 : index
            %131 = arith.addi %71, %3 : index
            %132 = arith.addi %72, %3 : index
            %133 = arith.addi %74, %6 : index
            %134 = vector.load %buffer1[%133] : memref<768xi16>, vector<32xi16>
            %135 = vector.load %buffer0[%125] : memref<3072xi16>, vector<2xi16>
            %136 = llvm.bitcast %135 : vector<2xi16> to vector<1xi32>
            %137 = vector.shuffle %136, %136 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %138 = llvm.bitcast %137 : vector<16xi32> to vector<32xi16>
            %139 = llvm.bitcast %138 : vector<32xi16> to vector<32xbf16>
            %140 = llvm.bitcast %134 : vector<32xi16> to vector<32xbf16>
            %141 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%82, %139, %140) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %142 = vector.load %buffer0[%126] : memref<3072xi16>, vector<2xi16>
            %143 = llvm.bitcast %142 : vector<2xi16> to vector<1xi32>
            %144 = vector.shuffle %143, %143 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %145 = llvm.bitcast %144 : vector<16xi32> to vector<32xi16>
            %146 = llvm.bitcast %145 : vector<32xi16> to vector<32xbf16>
            %147 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%88, %146, %140) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %148 = vector.load %buffer0[%127] : memref<3072xi16>, vector<2xi16>
            %149 = llvm.bitcast %148 : vector<2xi16> to vector<1xi32>
            %150 = vector.shuffle %149, %149 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %151 = llvm.bitcast %150 : vector<16xi32> to vector<32xi16>
            %152 = llvm.bitcast %151 : vector<32xi16> to vector<32xbf16>
            %153 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%94, %152, %140) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %154 = vector.load %buffer0[%128] : memref<3072xi16>, vector<2xi16>
            %155 = llvm.bitcast %154 : vector<2xi16> to vector<1xi32>
            %156 = vector.shuffle %155, %155 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %157 = llvm.bitcast %156 : vector<16xi32> to vector<32xi16>
            %158 = llvm.bitcast %157 : vector<32xi16> to vector<32xbf16>
            %159 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%100, %158, %140) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %160 = vector.load %buffer0[%129] : memref<3072xi16>, vector<2xi16>
            %161 = llvm.bitcast %160 : vector<2xi16> to vector<1xi32>
            %162 = vector.shuffle %161, %161 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %163 = llvm.bitcast %162 : vector<16xi32> to vector<32xi16>
            %164 = llvm.bitcast %163 : vector<32xi16> to vector<32xbf16>
            %165 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%106, %164, %140) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %166 = vector.load %buffer0[%130] : memref<3072xi16>, vector<2xi16>
            %167 = llvm.bitcast %166 : vector<2xi16> to vector<1xi32>
            %168 = vector.shuffle %167, %167 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %169 = llvm.bitcast %168 : vector<16xi32> to vector<32xi16>
            %170 = llvm.bitcast %169 : vector<32xi16> to vector<32xbf16>
            %171 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%112, %170, %140) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %172 = vector.load %buffer0[%131] : memref<3072xi16>, vector<2xi16>
            %173 = llvm.bitcast %172 : vector<2xi16> to vector<1xi32>
            %174 = vector.shuffle %173, %173 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %175 = llvm.bitcast %174 : vector<16xi32> to vector<32xi16>
            %176 = llvm.bitcast %175 : vector<32xi16> to vector<32xbf16>
            %177 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%118, %176, %140) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %178 = vector.load %buffer0[%132] : memref<3072xi16>, vector<2xi16>
            %179 = llvm.bitcast %178 : vector<2xi16> to vector<1xi32>
            %180 = vector.shuffle %179, %179 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %181 = llvm.bitcast %180 : vector<16xi32> to vector<32xi16>
            %182 = llvm.bitcast %181 : vector<32xi16> to vector<32xbf16>
            %183 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%124, %182, %140) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %184 = arith.addi %65, %29 : index
            %185 = arith.addi %66, %29 : index
            %186 = arith.addi %67, %29 : index
            %187 = arith.addi %68, %29 : index
            %188 = arith.addi %69, %29 : index
            %189 = arith.addi %70, %29 : index
            %190 = arith.addi %71, %29 : index
            %191 = arith.addi %72, %29 : index
            %192 = arith.addi %74, %9 : index
            %193 = vector.load %buffer1[%192] : memref<768xi16>, vector<32xi16>
            %194 = vector.load %buffer0[%184] : memref<3072xi16>, vector<2xi16>
            %195 = llvm.bitcast %194 : vector<2xi16> to vector<1xi32>
            %196 = vector.shuffle %195, %195 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %197 = llvm.bitcast %196 : vector<16xi32> to vector<32xi16>
            %198 = llvm.bitcast %197 : vector<32xi16> to vector<32xbf16>
            %199 = llvm.bitcast %193 : vector<32xi16> to vector<32xbf16>
            %200 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%141, %198, %199) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %201 = vector.load %buffer0[%185] : memref<3072xi16>, vector<2xi16>
            %202 = llvm.bitcast %201 : vector<2xi16> to vector<1xi32>
            %203 = vector.shuffle %202, %202 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %204 = llvm.bitcast %203 : vector<16xi32> to vector<32xi16>
            %205 = llvm.bitcast %204 : vector<32xi16> to vector<32xbf16>
            %206 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%147, %205, %199) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %207 = vector.load %buffer0[%186] : memref<3072xi16>, vector<2xi16>
            %208 = llvm.bitcast %207 : vector<2xi16> to vector<1xi32>
            %209 = vector.shuffle %208, %208 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %210 = llvm.bitcast %209 : vector<16xi32> to vector<32xi16>
            %211 = llvm.bitcast %210 : vector<32xi16> to vector<32xbf16>
            %212 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%153, %211, %199) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %213 = vector.load %buffer0[%187] : memref<3072xi16>, vector<2xi16>
            %214 = llvm.bitcast %213 : vector<2xi16> to vector<1xi32>
            %215 = vector.shuffle %214, %214 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %216 = llvm.bitcast %215 : vector<16xi32> to vector<32xi16>
            %217 = llvm.bitcast %216 : vector<32xi16> to vector<32xbf16>
            %218 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%159, %217, %199) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %219 = vector.load %buffer0[%188] : memref<3072xi16>, vector<2xi16>
            %220 = llvm.bitcast %219 : vector<2xi16> to vector<1xi32>
            %221 = vector.shuffle %220, %220 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %222 = llvm.bitcast %221 : vector<16xi32> to vector<32xi16>
            %223 = llvm.bitcast %222 : vector<32xi16> to vector<32xbf16>
            %224 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%165, %223, %199) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %225 = vector.load %buffer0[%189] : memref<3072xi16>, vector<2xi16>
            %226 = llvm.bitcast %225 : vector<2xi16> to vector<1xi32>
            %227 = vector.shuffle %226, %226 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %228 = llvm.bitcast %227 : vector<16xi32> to vector<32xi16>
            %229 = llvm.bitcast %228 : vector<32xi16> to vector<32xbf16>
            %230 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%171, %229, %199) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %231 = vector.load %buffer0[%190] : memref<3072xi16>, vector<2xi16>
            %232 = llvm.bitcast %231 : vector<2xi16> to vector<1xi32>
            %233 = vector.shuffle %232, %232 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %234 = llvm.bitcast %233 : vector<16xi32> to vector<32xi16>
            %235 = llvm.bitcast %234 : vector<32xi16> to vector<32xbf16>
            %236 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%177, %235, %199) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %237 = vector.load %buffer0[%191] : memref<3072xi16>, vector<2xi16>
            %238 = llvm.bitcast %237 : vector<2xi16> to vector<1xi32>
            %239 = vector.shuffle %238, %238 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %240 = llvm.bitcast %239 : vector<16xi32> to vector<32xi16>
            %241 = llvm.bitcast %240 : vector<32xi16> to vector<32xbf16>
            %242 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%183, %241, %199) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %243 = arith.addi %65, %35 : index
            %244 = arith.addi %66, %35 : index
            %245 = arith.addi %67, %35 : index
            %246 = arith.addi %68, %35 : index
            %247 = arith.addi %69, %35 : index
            %248 = arith.addi %70, %35 : index
            %249 = arith.addi %71, %35 : index
            %250 = arith.addi %72, %35 : index
            %251 = arith.constant 96 : index
            %252 = arith.addi %74, %251 : index
            %253 = vector.load %buffer1[%252] : memref<768xi16>, vector<32xi16>
            %254 = vector.load %buffer0[%243] : memref<3072xi16>, vector<2xi16>
            %255 = llvm.bitcast %254 : vector<2xi16> to vector<1xi32>
            %256 = vector.shuffle %255, %255 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %257 = llvm.bitcast %256 : vector<16xi32> to vector<32xi16>
            %258 = llvm.bitcast %257 : vector<32xi16> to vector<32xbf16>
            %259 = llvm.bitcast %253 : vector<32xi16> to vector<32xbf16>
            %260 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%200, %258, %259) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %261 = vector.load %buffer0[%244] : memref<3072xi16>, vector<2xi16>
            %262 = llvm.bitcast %261 : vector<2xi16> to vector<1xi32>
            %263 = vector.shuffle %262, %262 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %264 = llvm.bitcast %263 : vector<16xi32> to vector<32xi16>
            %265 = llvm.bitcast %264 : vector<32xi16> to vector<32xbf16>
            %266 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%206, %265, %259) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %267 = vector.load %buffer0[%245] : memref<3072xi16>, vector<2xi16>
            %268 = llvm.bitcast %267 : vector<2xi16> to vector<1xi32>
            %269 = vector.shuffle %268, %268 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %270 = llvm.bitcast %269 : vector<16xi32> to vector<32xi16>
            %271 = llvm.bitcast %270 : vector<32xi16> to vector<32xbf16>
            %272 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%212, %271, %259) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %273 = vector.load %buffer0[%246] : memref<3072xi16>, vector<2xi16>
            %274 = llvm.bitcast %273 : vector<2xi16> to vector<1xi32>
            %275 = vector.shuffle %274, %274 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %276 = llvm.bitcast %275 : vector<16xi32> to vector<32xi16>
            %277 = llvm.bitcast %276 : vector<32xi16> to vector<32xbf16>
            %278 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%218, %277, %259) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %279 = vector.load %buffer0[%247] : memref<3072xi16>, vector<2xi16>
            %280 = llvm.bitcast %279 : vector<2xi16> to vector<1xi32>
            %281 = vector.shuffle %280, %280 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %282 = llvm.bitcast %281 : vector<16xi32> to vector<32xi16>
            %283 = llvm.bitcast %282 : vector<32xi16> to vector<32xbf16>
            %284 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%224, %283, %259) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %285 = vector.load %buffer0[%248] : memref<3072xi16>, vector<2xi16>
            %286 = llvm.bitcast %285 : vector<2xi16> to vector<1xi32>
            %287 = vector.shuffle %286, %286 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %288 = llvm.bitcast %287 : vector<16xi32> to vector<32xi16>
            %289 = llvm.bitcast %288 : vector<32xi16> to vector<32xbf16>
            %290 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%230, %289, %259) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %291 = vector.load %buffer0[%249] : memref<3072xi16>, vector<2xi16>
            %292 = llvm.bitcast %291 : vector<2xi16> to vector<1xi32>
            %293 = vector.shuffle %292, %292 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %294 = llvm.bitcast %293 : vector<16xi32> to vector<32xi16>
            %295 = llvm.bitcast %294 : vector<32xi16> to vector<32xbf16>
            %296 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%236, %295, %259) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %297 = vector.load %buffer0[%250] : memref<3072xi16>, vector<2xi16>
            %298 = llvm.bitcast %297 : vector<2xi16> to vector<1xi32>
            %299 = vector.shuffle %298, %298 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %300 = llvm.bitcast %299 : vector<16xi32> to vector<32xi16>
            %301 = llvm.bitcast %300 : vector<32xi16> to vector<32xbf16>
            %302 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%242, %301, %259) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %303 = arith.addi %65, %16 : index
            %304 = arith.addi %66, %16 : index
            %305 = arith.addi %67, %16 : index
            %306 = arith.addi %68, %16 : index
            %307 = arith.addi %69, %16 : index
            %308 = arith.addi %70, %16 : index
            %309 = arith.addi %71, %16 : index
            %310 = arith.addi %72, %16 : index
            %311 = arith.constant 128 : index
            %312 = arith.addi %74, %311 : index
            %313 = vector.load %buffer1[%312] : memref<768xi16>, vector<32xi16>
            %314 = vector.load %buffer0[%303] : memref<3072xi16>, vector<2xi16>
            %315 = llvm.bitcast %314 : vector<2xi16> to vector<1xi32>
            %316 = vector.shuffle %315, %315 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %317 = llvm.bitcast %316 : vector<16xi32> to vector<32xi16>
            %318 = llvm.bitcast %317 : vector<32xi16> to vector<32xbf16>
            %319 = llvm.bitcast %313 : vector<32xi16> to vector<32xbf16>
            %320 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%260, %318, %319) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %321 = vector.load %buffer0[%304] : memref<3072xi16>, vector<2xi16>
            %322 = llvm.bitcast %321 : vector<2xi16> to vector<1xi32>
            %323 = vector.shuffle %322, %322 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %324 = llvm.bitcast %323 : vector<16xi32> to vector<32xi16>
            %325 = llvm.bitcast %324 : vector<32xi16> to vector<32xbf16>
            %326 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%266, %325, %319) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %327 = vector.load %buffer0[%305] : memref<3072xi16>, vector<2xi16>
            %328 = llvm.bitcast %327 : vector<2xi16> to vector<1xi32>
            %329 = vector.shuffle %328, %328 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %330 = llvm.bitcast %329 : vector<16xi32> to vector<32xi16>
            %331 = llvm.bitcast %330 : vector<32xi16> to vector<32xbf16>
            %332 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%272, %331, %319) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %333 = vector.load %buffer0[%306] : memref<3072xi16>, vector<2xi16>
            %334 = llvm.bitcast %333 : vector<2xi16> to vector<1xi32>
            %335 = vector.shuffle %334, %334 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %336 = llvm.bitcast %335 : vector<16xi32> to vector<32xi16>
            %337 = llvm.bitcast %336 : vector<32xi16> to vector<32xbf16>
            %338 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%278, %337, %319) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %339 = vector.load %buffer0[%307] : memref<3072xi16>, vector<2xi16>
            %340 = llvm.bitcast %339 : vector<2xi16> to vector<1xi32>
            %341 = vector.shuffle %340, %340 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %342 = llvm.bitcast %341 : vector<16xi32> to vector<32xi16>
            %343 = llvm.bitcast %342 : vector<32xi16> to vector<32xbf16>
            %344 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%284, %343, %319) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %345 = vector.load %buffer0[%308] : memref<3072xi16>, vector<2xi16>
            %346 = llvm.bitcast %345 : vector<2xi16> to vector<1xi32>
            %347 = vector.shuffle %346, %346 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %348 = llvm.bitcast %347 : vector<16xi32> to vector<32xi16>
            %349 = llvm.bitcast %348 : vector<32xi16> to vector<32xbf16>
            %350 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%290, %349, %319) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %351 = vector.load %buffer0[%309] : memref<3072xi16>, vector<2xi16>
            %352 = llvm.bitcast %351 : vector<2xi16> to vector<1xi32>
            %353 = vector.shuffle %352, %352 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %354 = llvm.bitcast %353 : vector<16xi32> to vector<32xi16>
            %355 = llvm.bitcast %354 : vector<32xi16> to vector<32xbf16>
            %356 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%296, %355, %319) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %357 = vector.load %buffer0[%310] : memref<3072xi16>, vector<2xi16>
            %358 = llvm.bitcast %357 : vector<2xi16> to vector<1xi32>
            %359 = vector.shuffle %358, %358 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %360 = llvm.bitcast %359 : vector<16xi32> to vector<32xi16>
            %361 = llvm.bitcast %360 : vector<32xi16> to vector<32xbf16>
            %362 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%302, %361, %319) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %363 = arith.constant 10 : index
            %364 = arith.addi %65, %363 : index
            %365 = arith.addi %66, %363 : index
            %366 = arith.addi %67, %363 : index
            %367 = arith.addi %68, %363 : index
            %368 = arith.addi %69, %363 : index
            %369 = arith.addi %70, %363 : index
            %370 = arith.addi %71, %363 : index
            %371 = arith.addi %72, %363 : index
            %372 = arith.constant 160 : index
            %373 = arith.addi %74, %372 : index
            %374 = vector.load %buffer1[%373] : memref<768xi16>, vector<32xi16>
            %375 = vector.load %buffer0[%364] : memref<3072xi16>, vector<2xi16>
            %376 = llvm.bitcast %375 : vector<2xi16> to vector<1xi32>
            %377 = vector.shuffle %376, %376 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %378 = llvm.bitcast %377 : vector<16xi32> to vector<32xi16>
            %379 = llvm.bitcast %378 : vector<32xi16> to vector<32xbf16>
            %380 = llvm.bitcast %374 : vector<32xi16> to vector<32xbf16>
            %381 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%320, %379, %380) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %382 = vector.load %buffer0[%365] : memref<3072xi16>, vector<2xi16>
            %383 = llvm.bitcast %382 : vector<2xi16> to vector<1xi32>
            %384 = vector.shuffle %383, %383 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %385 = llvm.bitcast %384 : vector<16xi32> to vector<32xi16>
            %386 = llvm.bitcast %385 : vector<32xi16> to vector<32xbf16>
            %387 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%326, %386, %380) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %388 = vector.load %buffer0[%366] : memref<3072xi16>, vector<2xi16>
            %389 = llvm.bitcast %388 : vector<2xi16> to vector<1xi32>
            %390 = vector.shuffle %389, %389 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %391 = llvm.bitcast %390 : vector<16xi32> to vector<32xi16>
            %392 = llvm.bitcast %391 : vector<32xi16> to vector<32xbf16>
            %393 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%332, %392, %380) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %394 = vector.load %buffer0[%367] : memref<3072xi16>, vector<2xi16>
            %395 = llvm.bitcast %394 : vector<2xi16> to vector<1xi32>
            %396 = vector.shuffle %395, %395 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %397 = llvm.bitcast %396 : vector<16xi32> to vector<32xi16>
            %398 = llvm.bitcast %397 : vector<32xi16> to vector<32xbf16>
            %399 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%338, %398, %380) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %400 = vector.load %buffer0[%368] : memref<3072xi16>, vector<2xi16>
            %401 = llvm.bitcast %400 : vector<2xi16> to vector<1xi32>
            %402 = vector.shuffle %401, %401 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %403 = llvm.bitcast %402 : vector<16xi32> to vector<32xi16>
            %404 = llvm.bitcast %403 : vector<32xi16> to vector<32xbf16>
            %405 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%344, %404, %380) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %406 = vector.load %buffer0[%369] : memref<3072xi16>, vector<2xi16>
            %407 = llvm.bitcast %406 : vector<2xi16> to vector<1xi32>
            %408 = vector.shuffle %407, %407 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %409 = llvm.bitcast %408 : vector<16xi32> to vector<32xi16>
            %410 = llvm.bitcast %409 : vector<32xi16> to vector<32xbf16>
            %411 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%350, %410, %380) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %412 = vector.load %buffer0[%370] : memref<3072xi16>, vector<2xi16>
            %413 = llvm.bitcast %412 : vector<2xi16> to vector<1xi32>
            %414 = vector.shuffle %413, %413 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %415 = llvm.bitcast %414 : vector<16xi32> to vector<32xi16>
            %416 = llvm.bitcast %415 : vector<32xi16> to vector<32xbf16>
            %417 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%356, %416, %380) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            %418 = vector.load %buffer0[%371] : memref<3072xi16>, vector<2xi16>
            %419 = llvm.bitcast %418 : vector<2xi16> to vector<1xi32>
            %420 = vector.shuffle %419, %419 [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>, vector<1xi32>
            %421 = llvm.bitcast %420 : vector<16xi32> to vector<32xi16>
            %422 = llvm.bitcast %421 : vector<32xi16> to vector<32xbf16>
            %423 = llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"(%362, %422, %380) : (vector<16xf32>, vector<32xbf16>, vector<32xbf16>) -> vector<16xf32>
            scf.yield %381, %387, %393, %399, %405, %411, %417, %423 : vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>, vector<16xf32>
          }
          vector.store %45#0, %11[%1] : memref<128xf32>, vector<16xf32>
          %424 = arith.constant 16 : index
          vector.store %45#1, %11[%424] : memref<128xf32>, vector<16xf32>
          vector.store %45#2, %11[%6] : memref<128xf32>, vector<16xf32>
          vector.store %45#3, %11[%19] : memref<128xf32>, vector<16xf32>
          vector.store %45#4, %11[%9] : memref<128xf32>, vector<16xf32>
          %425 = arith.constant 80 : index
          vector.store %45#5, %11[%425] : memref<128xf32>, vector<16xf32>
          %426 = arith.constant 96 : index
          vector.store %45#6, %11[%426] : memref<128xf32>, vector<16xf32>
          %427 = arith.constant 112 : index
          vector.store %45#7, %11[%427] : memref<128xf32>, vector<16xf32>
          %428 = arith.addi %15, %16 : index
          %429 = arith.minui %428, %9 : index
          scf.for %430 = %15 to %429 step %21 {
            %431 = arith.subi %430, %15 : index
            %432 = arith.muli %431, %424 : index
            %433 = vector.load %11[%432] : memref<128xf32>, vector<16xf32>
            %434 = arith.muli %430, %424 : index
            vector.store %433, %buffer2[%434] : memref<1024xf32>, vector<16xf32>
          }
        }
        return
      }
    }
  }

  // batch_matmul 2x32x48xf32 2x48x16xf32, as bf16
  util.func private @rewrite_1(%lhs: tensor<2x32x48xf32>, %rhs: tensor<48x16xf32>) -> tensor<2x32x16xf32> {
    %result = flow.dispatch @rewrite_1_recode_2x32x48xf32::@rewrite_1_recode_2x32x48xf32(%lhs) : (tensor<2x32x48xf32>) -> (tensor<2x32x48xi16>) loc("tilegauge.rewrite:rewrite_1")
    %result_2 = flow.dispatch @rewrite_1_panels_48x16::@rewrite_1_panels_48x16(%rhs) : (tensor<48x16xf32>) -> (tensor<1x1x768xi16>) loc("tilegauge.rewrite:rewrite_1")
    %result_3 = flow.dispatch @rewrite_1_vdpbf16ps_64x16x48::@rewrite_1_vdpbf16ps_64x16x48(%result, %result_2) : (tensor<2x32x48xi16>, tensor<1x1x768xi16>) -> (tensor<2x32x16xf32>) loc("tilegauge.rewrite:rewrite_1")
    util.return %result_3 : tensor<2x32x16xf32>
  }

  transform.named_sequence @__transform_main(%module: !transform.any_op {transform.consumed}) {
    %0 = transform.structured.match ops{["linalg.generic"]} filter_result_type = tensor<2x32x48xf32> in %module : (!transform.any_op) -> !transform.any_op
    // rewrite_0
    transform.foreach %0 : !transform.any_op {
    ^bb0(%op2: !transform.any_op):
      transform.sequence %op2 : !transform.any_op failures(suppress) {
      ^bb0(%op4: !transform.any_op):
        transform.sequence %op4 : !transform.any_op failures(propagate) {
        ^bb0(%op6: !transform.any_op):
          %8 = transform.structured.match ops{["linalg.generic"]} attributes {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>} filter_operand_types = [tensor<2x32x48xf32>, tensor<2x32x48xf32>] in %op6 : (!transform.any_op) -> !transform.any_op
          %9 = transform.num_associations %8 : (!transform.any_op) -> !transform.param<i64>
          %10 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %9, %10 : !transform.param<i64>
          %12 = transform.structured.match ops{["linalg.yield"]} in %op6 : (!transform.any_op) -> !transform.any_op
          %13 = transform.num_associations %12 : (!transform.any_op) -> !transform.param<i64>
          %14 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %13, %14 : !transform.param<i64>
          %16 = transform.get_producer_of_operand %12[0] : (!transform.any_op) -> !transform.any_op
          %ins0, %outs0 = transform.iree.match.cast_compatible_dag_from_root %16 { ^bb0(%x0: f32): %v1 = "arith.constant"() {value = 0.000000e+00 : f32} : () -> (f32) %v2 = "arith.cmpf"(%x0, %v1) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (f32, f32) -> (i1) %v3 = "arith.select"(%v2, %x0, %v1) {} : (i1, f32, f32) -> (f32) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %18 = transform.get_producer_of_operand %op6[0] : (!transform.any_op) -> !transform.any_op
          %ins1, %outs1 = transform.iree.match.cast_compatible_dag_from_root %18 { ^bb0(%x0: tensor<2x32x32xf32>, %x1: tensor<2x32x48xf32>, %x2: tensor<2x32x48xf32>): %y:1 = "linalg.batch_matmul"(%x0, %x1, %x2) ({ ^bb0(%e0: f32, %e1: f32, %e2: f32): %v3 = "arith.mulf"(%e0, %e1) {fastmath = #arith.fastmath<none>} : (f32, f32) -> (f32) %v4 = "arith.addf"(%e2, %v3) {fastmath = #arith.fastmath<none>} : (f32, f32) -> (f32) "linalg.yield"(%v4) {} : (f32) -> () }) {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], operandSegmentSizes = array<i32: 2, 1>} : (tensor<2x32x32xf32>, tensor<2x32x48xf32>, tensor<2x32x48xf32>) -> (tensor<2x32x48xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %20 = transform.get_consumers_of_result %18[0] : (!transform.any_op) -> !transform.any_op
          %21 = transform.num_associations %20 : (!transform.any_op) -> !transform.param<i64>
          %22 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %21, %22 : !transform.param<i64>
          %24 = transform.get_producer_of_operand %18[1] : (!transform.any_op) -> !transform.any_op
          %25 = transform.get_producer_of_operand %18[2] : (!transform.any_op) -> !transform.any_op
          %ins2, %outs2 = transform.iree.match.cast_compatible_dag_from_root %24 { ^bb0(%x0: tensor<32x48xf32>, %x1: tensor<2x32x48xf32>): %y:1 = "linalg.generic"(%x0, %x1) ({ ^bb0(%e0: f32, %e1: f32): "linalg.yield"(%e0) {} : (f32) -> () }) {indexing_maps = [affine_map<(d0, d1, d2) -> (d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>} : (tensor<32x48xf32>, tensor<2x32x48xf32>) -> (tensor<2x32x48xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %ins3, %outs3 = transform.iree.match.cast_compatible_dag_from_root %25 { ^bb0(%x0: f32, %x1: tensor<2x32x48xf32>): %y:1 = "linalg.fill"(%x0, %x1) ({ ^bb0(%e0: f32, %e1: f32): "linalg.yield"(%e0) {} : (f32) -> () }) {operandSegmentSizes = array<i32: 1, 1>} : (f32, tensor<2x32x48xf32>) -> (tensor<2x32x48xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %28 = transform.get_producer_of_operand %25[0] : (!transform.any_op) -> !transform.any_op
          %ins4, %outs4 = transform.iree.match.cast_compatible_dag_from_root %28 { ^bb0(): %y:1 = "arith.constant"() {value = 0.000000e+00 : f32} : () -> (f32) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %30 = transform.get_producer_of_operand %24[0] : (!transform.any_op) -> !transform.any_op
          transform.match.operation_name %30 ["arith.constant"] : !transform.any_op
          %32 = transform.get_operand %18[0] : (!transform.any_op) -> !transform.any_value
          %33 = transform.get_operand %24[0] : (!transform.any_op) -> !transform.any_value
          %34 = transform.merge_handles %32, %33 : !transform.any_value
          %35 = transform.get_result %op6[0] : (!transform.any_op) -> !transform.any_value
          %36 = transform.util.get_nearest_symbol_table %op6 : (!transform.any_op) -> !transform.any_op
          %37 = transform.util.import_symbol @rewrite_0_recode_2x32x32xf32 into %36 if undefined : (!transform.any_op) -> !transform.any_op
          %38 = transform.util.import_symbol @rewrite_0_panels_32x48 into %36 if undefined : (!transform.any_op) -> !transform.any_op
          %39 = transform.util.import_symbol @rewrite_0_vdpbf16ps_64x48x32 into %36 if undefined : (!transform.any_op) -> !transform.any_op
          %40 = transform.util.import_symbol @rewrite_0 into %36 if undefined : (!transform.any_op) -> !transform.any_op
          %41 = transform.util.cast_and_call %40(%34) -> %35 after %op6 : (!transform.any_op, !transform.any_value, !transform.any_value, !transform.any_op) -> !transform.any_op
        }
      }
    }
    %45 = transform.structured.match ops{["util.func"]} in %module : (!transform.any_op) -> !transform.any_op
    transform.apply_dce to %45 : !transform.any_op
    %47 = transform.structured.match ops{["linalg.batch_matmul"]} filter_result_type = tensor<2x32x16xf32> in %module : (!transform.any_op) -> !transform.any_op
    // rewrite_1
    transform.foreach %47 : !transform.any_op {
    ^bb0(%op49: !transform.any_op):
      transform.sequence %op49 : !transform.any_op failures(suppress) {
      ^bb0(%op51: !transform.any_op):
        transform.sequence %op51 : !transform.any_op failures(propagate) {
        ^bb0(%op53: !transform.any_op):
          %ins0, %outs0 = transform.iree.match.cast_compatible_dag_from_root %op53 { ^bb0(%x0: tensor<2x32x48xf32>, %x1: tensor<2x48x16xf32>, %x2: tensor<2x32x16xf32>): %y:1 = "linalg.batch_matmul"(%x0, %x1, %x2) ({ ^bb0(%e0: f32, %e1: f32, %e2: f32): %v3 = "arith.mulf"(%e0, %e1) {fastmath = #arith.fastmath<none>} : (f32, f32) -> (f32) %v4 = "arith.addf"(%e2, %v3) {fastmath = #arith.fastmath<none>} : (f32, f32) -> (f32) "linalg.yield"(%v4) {} : (f32) -> () }) {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], operandSegmentSizes = array<i32: 2, 1>} : (tensor<2x32x48xf32>, tensor<2x48x16xf32>, tensor<2x32x16xf32>) -> (tensor<2x32x16xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %56 = transform.get_producer_of_operand %op53[1] : (!transform.any_op) -> !transform.any_op
          %57 = transform.get_producer_of_operand %op53[2] : (!transform.any_op) -> !transform.any_op
          %ins1, %outs1 = transform.iree.match.cast_compatible_dag_from_root %56 { ^bb0(%x0: tensor<48x16xf32>, %x1: tensor<2x48x16xf32>): %y:1 = "linalg.generic"(%x0, %x1) ({ ^bb0(%e0: f32, %e1: f32): "linalg.yield"(%e0) {} : (f32) -> () }) {indexing_maps = [affine_map<(d0, d1, d2) -> (d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>} : (tensor<48x16xf32>, tensor<2x48x16xf32>) -> (tensor<2x48x16xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %ins2, %outs2 = transform.iree.match.cast_compatible_dag_from_root %57 { ^bb0(%x0: f32, %x1: tensor<2x32x16xf32>): %y:1 = "linalg.fill"(%x0, %x1) ({ ^bb0(%e0: f32, %e1: f32): "linalg.yield"(%e0) {} : (f32) -> () }) {operandSegmentSizes = array<i32: 1, 1>} : (f32, tensor<2x32x16xf32>) -> (tensor<2x32x16xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %60 = transform.get_producer_of_operand %57[0] : (!transform.any_op) -> !transform.any_op
          %ins3, %outs3 = transform.iree.match.cast_compatible_dag_from_root %60 { ^bb0(): %y:1 = "arith.constant"() {value = 0.000000e+00 : f32} : () -> (f32) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %62 = transform.get_producer_of_operand %56[0] : (!transform.any_op) -> !transform.any_op
          transform.match.operation_name %62 ["arith.constant"] : !transform.any_op
          %64 = transform.get_operand %op53[0] : (!transform.any_op) -> !transform.any_value
          %65 = transform.get_operand %56[0] : (!transform.any_op) -> !transform.any_value
          %66 = transform.merge_handles %64, %65 : !transform.any_value
          %67 = transform.get_result %op53[0] : (!transform.any_op) -> !transform.any_value
          %68 = transform.util.get_nearest_symbol_table %op53 : (!transform.any_op) -> !transform.any_op
          %69 = transform.util.import_symbol @rewrite_1_recode_2x32x48xf32 into %68 if undefined : (!transform.any_op) -> !transform.any_op
          %70 = transform.util.import_symbol @rewrite_1_panels_48x16 into %68 if undefined : (!transform.any_op) -> !transform.any_op
          %71 = transform.util.import_symbol @rewrite_1_vdpbf16ps_64x16x48 into %68 if undefined : (!transform.any_op) -> !transform.any_op
          %72 = transform.util.import_symbol @rewrite_1 into %68 if undefined : (!transform.any_op) -> !transform.any_op
          %73 = transform.util.cast_and_call %72(%66) -> %67 after %op53 : (!transform.any_op, !transform.any_value, !transform.any_value, !transform.any_op) -> !transform.any_op
        }
      }
    }
    %77 = transform.structured.match ops{["util.func"]} in %module : (!transform.any_op) -> !transform.any_op
    transform.apply_dce to %77 : !transform.any_op
    %79 = transform.apply_registered_pass "inline" to %module : (!transform.any_op) -> !transform.any_op
    %80 = transform.apply_registered_pass "canonicalize" to %79 : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}
