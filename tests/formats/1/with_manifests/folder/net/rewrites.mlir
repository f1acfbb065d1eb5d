module attributes {transform.with_named_sequence} {
  stream.executable private @rewrite_0_panels_32x48 {
    stream.executable.export public @rewrite_0_panels_32x48 workgroups() -> (index, index, index) {
      %count = arith.constant 2 : index
      %one = arith.constant 1 : index
      stream.return %count, %one, %one : index, index, index
    }
    builtin.module {
      func.func @rewrite_0_panels_32x48(%binding0: !stream.binding, %binding1: !stream.binding) attributes {tilegauge.flops = 0 : i64, tilegauge.bytes = 12288 : i64, translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
        %1 = arith.constant 0 : index
        %buffer0 = stream.binding.subspan %binding0[%1] : !stream.binding -> memref<1536xf32>
        %buffer1 = stream.binding.subspan %binding1[%1] : !stream.binding -> memref<1536xf32>
        %2 = stream.dispatch.workgroup.id[0] : index
        %3 = arith.constant 2 : index
        %4 = arith.remui %2, %3 : index
        %5 = arith.constant 24 : index
        %6 = arith.muli %4, %5 : index
        %7 = arith.divui %2, %3 : index
        %8 = arith.constant 32 : index
        %9 = arith.muli %2, %8 : index
        %10 = arith.muli %9, %5 : index
        %12 = arith.constant 1 : index
        scf.for %11 = %1 to %8 step %12 {
          %13 = arith.constant 48 : index
          %14 = arith.muli %11, %13 : index
          %15 = arith.addi %6, %14 : index
          %17 = arith.constant 8 : index
          scf.for %16 = %1 to %5 step %17 {
            %18 = arith.addi %15, %16 : index
            %19 = vector.load %buffer0[%18] : memref<1536xf32>, vector<8xf32>
            %20 = arith.muli %11, %5 : index
            %21 = arith.addi %10, %20 : index
            %22 = arith.addi %21, %16 : index
            vector.store %19, %buffer1[%22] : memref<1536xf32>, vector<8xf32>
          }
        }
        return
      }
    }
  }

  stream.executable private @rewrite_0_packed_Dx48x32 {
    stream.executable.export public @rewrite_0_packed_Dx48x32 workgroups(%count: index) -> (index, index, index) {
    
      %one = arith.constant 1 : index
      stream.return %count, %one, %one : index, index, index
    }
    builtin.module {
      func.func @rewrite_0_packed_Dx48x32(%binding0: !stream.binding, %binding1: !stream.binding, %n0: index, %binding2: !stream.binding) attributes {tilegauge.flops = -1 : i64, tilegauge.bytes = -1 : i64, translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
        %1 = arith.constant 0 : index
        %2 = arith.constant 64 : index
        %3 = arith.muli %2, %n0 : index
        %buffer0 = stream.binding.subspan %binding0[%1] : !stream.binding -> memref<?xf32>{%3}
        %buffer1 = stream.binding.subspan %binding1[%1] : !stream.binding -> memref<1536xf32>
        %4 = arith.constant 96 : index
        %5 = arith.muli %4, %n0 : index
        %buffer2 = stream.binding.subspan %binding2[%1] : !stream.binding -> memref<?xf32>{%5}
        %6 = stream.dispatch.workgroup.id[0] : index
        %7 = arith.constant 2 : index
        %8 = arith.constant 23 : index
        %9 = arith.muli %7, %n0 : index
        %10 = arith.addi %8, %9 : index
        %11 = arith.constant 24 : index
        %12 = arith.divsi %10, %11 : index
        %13 = arith.muli %7, %12 : index
        %14 = arith.divui %6, %13 : index
        %15 = arith.divui %6, %7 : index
        %16 = arith.remui %15, %12 : index
        %17 = arith.constant 4 : index
        %18 = arith.constant 3 : index
        %19 = arith.constant -1 : index
        %20 = arith.addi %19, %12 : index
        %21 = arith.addi %20, %9 : index
        %22 = arith.divsi %21, %12 : index
        %23 = arith.addi %18, %22 : index
        %24 = arith.divsi %23, %17 : index
        %25 = arith.muli %17, %24 : index
        %26 = arith.muli %16, %25 : index
        %27 = arith.addi %26, %25 : index
        %28 = arith.minui %27, %9 : index
        %29 = arith.remui %6, %7 : index
        %30 = arith.muli %29, %11 : index
        %31 = arith.addi %30, %11 : index
        %32 = arith.constant 48 : index
        %33 = arith.minui %31, %32 : index
        scf.for %34 = %30 to %33 step %11 {
          %35 = arith.muli %14, %7 : index
          %36 = arith.divui %34, %11 : index
          %37 = arith.addi %35, %36 : index
          %38 = arith.constant 32 : index
          %39 = arith.muli %37, %38 : index
          %40 = arith.muli %39, %11 : index
          %41 = arith.addi %34, %11 : index
          %42 = arith.divui %41, %11 : index
          %43 = arith.addi %35, %42 : index
          %44 = arith.muli %43, %38 : index
          %45 = arith.muli %44, %11 : index
          scf.for %46 = %26 to %28 step %17 {
            %47 = arith.divsi %9, %17 : index
            %48 = arith.muli %17, %47 : index
            %49 = arith.cmpi ult, %46, %48 : index
            scf.if %49 {
              %51 = arith.constant 8 : index
              %52 = arith.addi %34, %51 : index
              %53 = arith.constant 16 : index
              %54 = arith.addi %34, %53 : index
              %55 = arith.constant 1 : index
              %56 = arith.addi %46, %55 : index
              %57 = arith.addi %46, %7 : index
              %58 = arith.addi %46, %18 : index
              %59 = arith.muli %46, %38 : index
              %60 = arith.muli %56, %38 : index
              %61 = arith.muli %57, %38 : index
              %62 = arith.muli %58, %38 : index
              %63 = arith.subi %46, %26 : index
              %64 = arith.divui %63, %17 : index
              %65 = arith.muli %64, %38 : index
              %66 = arith.constant dense<0.0> : vector<8xf32>
              %68:12 = scf.for %67 = %1 to %38 step %17 iter_args(%69 = %66, %70 = %66, %71 = %66, %72 = %66, %73 = %66, %74 = %66, %75 = %66, %76 = %66, %77 = %66, %78 = %66, %79 = %66, %80 = %66) -> (vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>) {
                %81 = arith.addi %59, %67 : index
                %82 = arith.addi %60, %67 : index
                %83 = arith.addi %61, %67 : index
                %84 = arith.addi %62, %67 : index
                %85 = arith.muli %67, %11 : index
                %86 = arith.addi %40, %85 : index
                %87 = arith.addi %65, %67 : index
                %88 = arith.constant 256 : index
                %89 = arith.muli %87, %88 : index
                %90 = arith.constant 1024 : index
                %91 = arith.divui %89, %90 : index
                %92 = arith.muli %91, %53 : index
                %93 = arith.addi %45, %92 : index
                memref.prefetch %buffer1[%93], read, locality<2>, data : memref<1536xf32>
                %94 = vector.load %buffer1[%86] : memref<1536xf32>, vector<8xf32>
                %95 = arith.addi %86, %51 : index
                %96 = vector.load %buffer1[%95] : memref<1536xf32>, vector<8xf32>
                %97 = arith.addi %86, %53 : index
                %98 = vector.load %buffer1[%97] : memref<1536xf32>, vector<8xf32>
                %99 = memref.load %buffer0[%81] : memref<?xf32>
                %100 = vector.broadcast %99 : f32 to vector<8xf32>
                %101 = vector.fma %100, %94, %69 : vector<8xf32>
                %102 = vector.fma %100, %96, %70 : vector<8xf32>
                %103 = vector.fma %100, %98, %71 : vector<8xf32>
                %104 = memref.load %buffer0[%82] : memref<?xf32>
                %105 = vector.broadcast %104 : f32 to vector<8xf32>
                %106 = vector.fma %105, %94, %72 : vector<8xf32>
                %107 = vector.fma %105, %96, %73 : vector<8xf32>
                %108 = vector.fma %105, %98, %74 : vector<8xf32>
                %109 = memref.load %buffer0[%83] : memref<?xf32>
                %110 = vector.broadcast %109 : f32 to vector<8xf32>
                %111 = vector.fma %110, %94, %75 : vector<8xf32>
                %112 = vector.fma %110, %96, %76 : vector<8xf32>
                %113 = vector.fma %110, %98, %77 : vector<8xf32>
                %114 = memref.load %buffer0[%84] : memref<?xf32>
                %115 = vector.broadcast %114 : f32 to vector<8xf32>
                %116 = vector.fma %115, %94, %78 : vector<8xf32>
                %117 = vector.fma %115, %96, %79 : vector<8xf32>
                %118 = vector.fma %115, %98, %80 : vector<8xf32>
                %119 = arith.addi %81, %55 : index
                %120 = arith.addi %82, %55 : index
                %121 = arith.addi %83, %55 : index
                %122 = arith.addi %84, %55 : index
                %123 = arith.addi %86, %11 : index
                %124 = vector.load %buffer1[%123] : memref<1536xf32>, vector<8xf32>
                %125 = arith.addi %123, %51 : index
                %126 = vector.load %buffer1[%125] : memref<1536xf32>, vector<8xf32>
                %127 = arith.addi %123, %53 : index
                %128 = vector.load %buffer1[%127] : memref<1536xf32>, vector<8xf32>
                %129 = memref.load %buffer0[%119] : memref<?xf32>
                %130 = vector.broadcast %129 : f32 to vector<8xf32>
                %131 = vector.fma %130, %124, %101 : vector<8xf32>
                %132 = vector.fma %130, %126, %102 : vector<8xf32>
                %133 = vector.fma %130, %128, %103 : vector<8xf32>
                %134 = memref.load %buffer0[%120] : memref<?xf32>
                %135 = vector.broadcast %134 : f32 to vector<8xf32>
                %136 = vector.fma %135, %124, %106 : vector<8xf32>
                %137 = vector.fma %135, %126, %107 : vector<8xf32>
                %138 = vector.fma %135, %128, %108 : vector<8xf32>
                %139 = memref.load %buffer0[%121] : memref<?xf32>
                %140 = vector.broadcast %139 : f32 to vector<8xf32>
                %141 = vector.fma %140, %124, %111 : vector<8xf32>
                %142 = vector.fma %140, %126, %112 : vector<8xf32>
                %143 = vector.fma %140, %128, %113 : vector<8xf32>
                %144 = memref.load %buffer0[%122] : memref<?xf32>
                %145 = vector.broadcast %144 : f32 to vector<8xf32>
                %146 = vector.fma %145, %124, %116 : vector<8xf32>
                %147 = vector.fma %145, %126, %117 : vector<8xf32>
                %148 = vector.fma %145, %128, %118 : vector<8xf32>
                %149 = arith.addi %81, %7 : index
                %150 = arith.addi %82, %7 : index
                %151 = arith.addi %83, %7 : index
                %152 = arith.addi %84, %7 : index
                %153 = arith.addi %86, %32 : index
                %154 = vector.load %buffer1[%153] : memref<1536xf32>, vector<8xf32>
                %155 = arith.addi %153, %51 : index
                %156 = vector.load %buffer1[%155] : memref<1536xf32>, vector<8xf32>
                %157 = arith.addi %153, %53 : index
                %158 = vector.load %buffer1[%157] : memref<1536xf32>, vector<8xf32>
                %159 = memref.load %buffer0[%149] : memref<?xf32>
                %160 = vector.broadcast %159 : f32 to vector<8xf32>
                %161 = vector.fma %160, %154, %131 : vector<8xf32>
                %162 = vector.fma %160, %156, %132 : vector<8xf32>
                %163 = vector.fma %160, %158, %133 : vector<8xf32>
                %164 = memref.load %buffer0[%150] : memref<?xf32>
                %165 = vector.broadcast %164 : f32 to vector<8xf32>
                %166 = vector.fma %165, %154, %136 : vector<8xf32>
                %167 = vector.fma %165, %156, %137 : vector<8xf32>
                %168 = vector.fma %165, %158, %138 : vector<8xf32>
                %169 = memref.load %buffer0[%151] : memref<?xf32>
                %170 = vector.broadcast %169 : f32 to vector<8xf32>
                %171 = vector.fma %170, %154, %141 : vector<8xf32>
                %172 = vector.fma %170, %156, %142 : vector<8xf32>
                %173 = vector.fma %170, %158, %143 : vector<8xf32>
                %174 = memref.load %buffer0[%152] : memref<?xf32>
                %175 = vector.broadcast %174 : f32 to vector<8xf32>
                %176 = vector.fma %175, %154, %146 : vector<8xf32>
                %177 = vector.fma %175, %156, %147 : vector<8xf32>
                %178 = vector.fma %175, %158, %148 : vector<8xf32>
                %179 = arith.addi %81, %18 : index
                %180 = arith.addi %82, %18 : index
                %181 = arith.addi %83, %18 : index
                %182 = arith.addi %84, %18 : index
                %183 = arith.constant 72 : index
                %184 = arith.addi %86, %183 : index
                %185 = vector.load %buffer1[%184] : memref<1536xf32>, vector<8xf32>
                %186 = arith.addi %184, %51 : index
                %187 = vector.load %buffer1[%186] : memref<1536xf32>, vector<8xf32>
                %188 = arith.addi %184, %53 : index
                %189 = vector.load %buffer1[%188] : memref<1536xf32>, vector<8xf32>
                %190 = memref.load %buffer0[%179] : memref<?xf32>
                %191 = vector.broadcast %190 : f32 to vector<8xf32>
                %192 = vector.fma %191, %185, %161 : vector<8xf32>
                %193 = vector.fma %191, %187, %162 : vector<8xf32>
                %194 = vector.fma %191, %189, %163 : vector<8xf32>
                %195 = memref.load %buffer0[%180] : memref<?xf32>
                %196 = vector.broadcast %195 : f32 to vector<8xf32>
                %197 = vector.fma %196, %185, %166 : vector<8xf32>
                %198 = vector.fma %196, %187, %167 : vector<8xf32>
                %199 = vector.fma %196, %189, %168 : vector<8xf32>
                %200 = memref.load %buffer0[%181] : memref<?xf32>
                %201 = vector.broadcast %200 : f32 to vector<8xf32>
                %202 = vector.fma %201, %185, %171 : vector<8xf32>
                %203 = vector.fma %201, %187, %172 : vector<8xf32>
                %204 = vector.fma %201, %189, %173 : vector<8xf32>
                %205 = memref.load %buffer0[%182] : memref<?xf32>
                %206 = vector.broadcast %205 : f32 to vector<8xf32>
                %207 = vector.fma %206, %185, %176 : vector<8xf32>
                %208 = vector.fma %206, %187, %177 : vector<8xf32>
                %209 = vector.fma %206, %189, %178 : vector<8xf32>
                scf.yield %192, %193, %194, %197, %198, %199, %202, %203, %204, %207, %208, %209 : vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>
              }
              %210 = arith.constant dense<0.000000e+00> : vector<8xf32>
              %211 = "arith.cmpf"(%68#0, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %212 = "arith.select"(%211, %68#0, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %213 = arith.muli %46, %32 : index
              %214 = arith.addi %213, %34 : index
              vector.store %212, %buffer2[%214] : memref<?xf32>, vector<8xf32>
              %215 = "arith.cmpf"(%68#1, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %216 = "arith.select"(%215, %68#1, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %217 = arith.addi %213, %52 : index
              vector.store %216, %buffer2[%217] : memref<?xf32>, vector<8xf32>
              %218 = "arith.cmpf"(%68#2, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %219 = "arith.select"(%218, %68#2, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %220 = arith.addi %213, %54 : index
              vector.store %219, %buffer2[%220] : memref<?xf32>, vector<8xf32>
              %221 = "arith.cmpf"(%68#3, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %222 = "arith.select"(%221, %68#3, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %223 = arith.muli %56, %32 : index
              %224 = arith.addi %223, %34 : index
              vector.store %222, %buffer2[%224] : memref<?xf32>, vector<8xf32>
              %225 = "arith.cmpf"(%68#4, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %226 = "arith.select"(%225, %68#4, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %227 = arith.addi %223, %52 : index
              vector.store %226, %buffer2[%227] : memref<?xf32>, vector<8xf32>
              %228 = "arith.cmpf"(%68#5, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %229 = "arith.select"(%228, %68#5, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %230 = arith.addi %223, %54 : index
              vector.store %229, %buffer2[%230] : memref<?xf32>, vector<8xf32>
              %231 = "arith.cmpf"(%68#6, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %232 = "arith.select"(%231, %68#6, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %233 = arith.muli %57, %32 : index
              %234 = arith.addi %233, %34 : index
              vector.store %232, %buffer2[%234] : memref<?xf32>, vector<8xf32>
              %235 = "arith.cmpf"(%68#7, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %236 = "arith.select"(%235, %68#7, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %237 = arith.addi %233, %52 : index
              vector.store %236, %buffer2[%237] : memref<?xf32>, vector<8xf32>
              %238 = "arith.cmpf"(%68#8, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %239 = "arith.select"(%238, %68#8, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %240 = arith.addi %233, %54 : index
              vector.store %239, %buffer2[%240] : memref<?xf32>, vector<8xf32>
              %241 = "arith.cmpf"(%68#9, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %242 = "arith.select"(%241, %68#9, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %243 = arith.muli %58, %32 : index
              %244 = arith.addi %243, %34 : index
              vector.store %242, %buffer2[%244] : memref<?xf32>, vector<8xf32>
              %245 = "arith.cmpf"(%68#10, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %246 = "arith.select"(%245, %68#10, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %247 = arith.addi %243, %52 : index
              vector.store %246, %buffer2[%247] : memref<?xf32>, vector<8xf32>
              %248 = "arith.cmpf"(%68#11, %210) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
              %249 = "arith.select"(%248, %68#11, %210) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
              %250 = arith.addi %243, %54 : index
              vector.store %249, %buffer2[%250] : memref<?xf32>, vector<8xf32>
            }
            else {
              %251 = arith.constant -4 : index
              %252 = arith.muli %251, %47 : index
              %253 = arith.addi %252, %9 : index
              %254 = arith.divsi %253, %17 : index
              %255 = arith.muli %17, %254 : index
              %256 = arith.addi %46, %255 : index
              %257 = arith.constant -2 : index
              %258 = arith.muli %257, %47 : index
              %259 = arith.addi %258, %n0 : index
              %260 = arith.divsi %259, %7 : index
              %261 = arith.muli %257, %260 : index
              %262 = arith.addi %261, %258 : index
              %263 = arith.addi %262, %n0 : index
              %264 = arith.cmpi ult, %1, %263 : index
              scf.if %264 {
                %266 = arith.constant 8 : index
                %267 = arith.addi %34, %266 : index
                %268 = arith.constant 16 : index
                %269 = arith.addi %34, %268 : index
                %270 = arith.constant 1 : index
                %271 = arith.addi %256, %270 : index
                %272 = arith.muli %256, %38 : index
                %273 = arith.muli %271, %38 : index
                %274 = arith.subi %256, %26 : index
                %275 = arith.divui %274, %17 : index
                %276 = arith.muli %275, %38 : index
                %277 = arith.constant dense<0.0> : vector<8xf32>
                %279:6 = scf.for %278 = %1 to %38 step %17 iter_args(%280 = %277, %281 = %277, %282 = %277, %283 = %277, %284 = %277, %285 = %277) -> (vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>) {
                  %286 = arith.addi %272, %278 : index
                  %287 = arith.addi %273, %278 : index
                  %288 = arith.muli %278, %11 : index
                  %289 = arith.addi %40, %288 : index
                  %290 = arith.addi %276, %278 : index
                  %291 = arith.constant 256 : index
                  %292 = arith.muli %290, %291 : index
                  %293 = arith.constant 1024 : index
                  %294 = arith.divui %292, %293 : index
                  %295 = arith.muli %294, %268 : index
                  %296 = arith.addi %45, %295 : index
                  memref.prefetch %buffer1[%296], read, locality<2>, data : memref<1536xf32>
                  %297 = vector.load %buffer1[%289] : memref<1536xf32>, vector<8xf32>
                  %298 = arith.addi %289, %266 : index
                  %299 = vector.load %buffer1[%298] : memref<1536xf32>, vector<8xf32>
                  %300 = arith.addi %289, %268 : index
                  %301 = vector.load %buffer1[%300] : memref<1536xf32>, vector<8xf32>
                  %302 = memref.load %buffer0[%286] : memref<?xf32>
                  %303 = vector.broadcast %302 : f32 to vector<8xf32>
                  %304 = vector.fma %303, %297, %280 : vector<8xf32>
                  %305 = vector.fma %303, %299, %281 : vector<8xf32>
                  %306 = vector.fma %303, %301, %282 : vector<8xf32>
                  %307 = memref.load %buffer0[%287] : memref<?xf32>
                  %308 = vector.broadcast %307 : f32 to vector<8xf32>
                  %309 = vector.fma %308, %297, %283 : vector<8xf32>
                  %310 = vector.fma %308, %299, %284 : vector<8xf32>
                  %311 = vector.fma %308, %301, %285 : vector<8xf32>
                  %312 = arith.addi %286, %270 : index
                  %313 = arith.addi %287, %270 : index
                  %314 = arith.addi %289, %11 : index
                  %315 = vector.load %buffer1[%314] : memref<1536xf32>, vector<8xf32>
                  %316 = arith.addi %314, %266 : index
                  %317 = vector.load %buffer1[%316] : memref<1536xf32>, vector<8xf32>
                  %318 = arith.addi %314, %268 : index
                  %319 = vector.load %buffer1[%318] : memref<1536xf32>, vector<8xf32>
                  %320 = memref.load %buffer0[%312] : memref<?xf32>
                  %321 = vector.broadcast %320 : f32 to vector<8xf32>
                  %322 = vector.fma %321, %315, %304 : vector<8xf32>
                  %323 = vector.fma %321, %317, %305 : vector<8xf32>
                  %324 = vector.fma %321, %319, %306 : vector<8xf32>
                  %325 = memref.load %buffer0[%313] : memref<?xf32>
                  %326 = vector.broadcast %325 : f32 to vector<8xf32>
                  %327 = vector.fma %326, %315, %309 : vector<8xf32>
                  %328 = vector.fma %326, %317, %310 : vector<8xf32>
                  %329 = vector.fma %326, %319, %311 : vector<8xf32>
                  %330 = arith.addi %286, %7 : index
                  %331 = arith.addi %287, %7 : index
                  %332 = arith.addi %289, %32 : index
                  %333 = vector.load %buffer1[%332] : memref<1536xf32>, vector<8xf32>
                  %334 = arith.addi %332, %266 : index
                  %335 = vector.load %buffer1[%334] : memref<1536xf32>, vector<8xf32>
                  %336 = arith.addi %332, %268 : index
                  %337 = vector.load %buffer1[%336] : memref<1536xf32>, vector<8xf32>
                  %338 = memref.load %buffer0[%330] : memref<?xf32>
                  %339 = vector.broadcast %338 : f32 to vector<8xf32>
                  %340 = vector.fma %339, %333, %322 : vector<8xf32>
                  %341 = vector.fma %339, %335, %323 : vector<8xf32>
                  %342 = vector.fma %339, %337, %324 : vector<8xf32>
                  %343 = memref.load %buffer0[%331] : memref<?xf32>
                  %344 = vector.broadcast %343 : f32 to vector<8xf32>
                  %345 = vector.fma %344, %333, %327 : vector<8xf32>
                  %346 = vector.fma %344, %335, %328 : vector<8xf32>
                  %347 = vector.fma %344, %337, %329 : vector<8xf32>
                  %348 = arith.addi %286, %18 : index
                  %349 = arith.addi %287, %18 : index
                  %350 = arith.constant 72 : index
                  %351 = arith.addi %289, %350 : index
                  %352 = vector.load %buffer1[%351] : memref<1536xf32>, vector<8xf32>
                  %353 = arith.addi %351, %266 : index
                  %354 = vector.load %buffer1[%353] : memref<1536xf32>, vector<8xf32>
                  %355 = arith.addi %351, %268 : index
                  %356 = vector.load %buffer1[%355] : memref<1536xf32>, vector<8xf32>
                  %357 = memref.load %buffer0[%348] : memref<?xf32>
                  %358 = vector.broadcast %357 : f32 to vector<8xf32>
                  %359 = vector.fma %358, %352, %340 : vector<8xf32>
                  %360 = vector.fma %358, %354, %341 : vector<8xf32>
                  %361 = vector.fma %358, %356, %342 : vector<8xf32>
                  %362 = memref.load %buffer0[%349] : memref<?xf32>
                  %363 = vector.broadcast %362 : f32 to vector<8xf32>
                  %364 = vector.fma %363, %352, %345 : vector<8xf32>
                  %365 = vector.fma %363, %354, %346 : vector<8xf32>
                  %366 = vector.fma %363, %356, %347 : vector<8xf32>
                  scf.yield %359, %360, %361, %364, %365, %366 : vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>
                }
                %367 = arith.constant dense<0.000000e+00> : vector<8xf32>
                %368 = "arith.cmpf"(%279#0, %367) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
                %369 = "arith.select"(%368, %279#0, %367) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
                %370 = arith.muli %256, %32 : index
                %371 = arith.addi %370, %34 : index
                vector.store %369, %buffer2[%371] : memref<?xf32>, vector<8xf32>
                %372 = "arith.cmpf"(%279#1, %367) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
                %373 = "arith.select"(%372, %279#1, %367) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
                %374 = arith.addi %370, %267 : index
                vector.store %373, %buffer2[%374] : memref<?xf32>, vector<8xf32>
                %375 = "arith.cmpf"(%279#2, %367) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
                %376 = "arith.select"(%375, %279#2, %367) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
                %377 = arith.addi %370, %269 : index
                vector.store %376, %buffer2[%377] : memref<?xf32>, vector<8xf32>
                %378 = "arith.cmpf"(%279#3, %367) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
                %379 = "arith.select"(%378, %279#3, %367) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
                %380 = arith.muli %271, %32 : index
                %381 = arith.addi %380, %34 : index
                vector.store %379, %buffer2[%381] : memref<?xf32>, vector<8xf32>
                %382 = "arith.cmpf"(%279#4, %367) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
                %383 = "arith.select"(%382, %279#4, %367) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
                %384 = arith.addi %380, %267 : index
                vector.store %383, %buffer2[%384] : memref<?xf32>, vector<8xf32>
                %385 = "arith.cmpf"(%279#5, %367) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (vector<8xf32>, vector<8xf32>) -> vector<8xi1>
                %386 = "arith.select"(%385, %279#5, %367) {} : (vector<8xi1>, vector<8xf32>, vector<8xf32>) -> vector<8xf32>
                %387 = arith.addi %380, %269 : index
                vector.store %386, %buffer2[%387] : memref<?xf32>, vector<8xf32>
              }
              else {
              }
              %388 = arith.addi %46, %253 : index
            }
          }
        }
        return
      }
    }
  }

  // batch_matmul 2x?x32xf32 2x32x48xf32, as packed
  util.func private @rewrite_0(%lhs: tensor<2x?x32xf32>, %rhs: tensor<32x48xf32>) -> tensor<2x?x48xf32> {
    %result = flow.dispatch @rewrite_0_panels_32x48::@rewrite_0_panels_32x48(%rhs) : (tensor<32x48xf32>) -> (tensor<1x2x32x24xf32>) loc("tilegauge.rewrite:rewrite_0")
    %size = arith.constant 2 : index
    %size_2 = arith.constant 23 : index
    %size_3 = arith.constant 1 : index
    %size_4 = tensor.dim %lhs, %size_3 : tensor<2x?x32xf32>
    %size_5 = arith.muli %size, %size_4 : index
    %size_6 = arith.addi %size_2, %size_5 : index
    %size_7 = arith.constant 24 : index
    %size_8 = arith.divsi %size_6, %size_7 : index
    %size_9 = arith.muli %size, %size_8 : index
    %result_2 = flow.dispatch @rewrite_0_packed_Dx48x32::@rewrite_0_packed_Dx48x32[%size_9](%lhs, %result, %size_4) : (tensor<2x?x32xf32>{%size_4}, tensor<1x2x32x24xf32>, index) -> (tensor<2x?x48xf32>{%size_4}) loc("tilegauge.rewrite:rewrite_0")
    util.return %result_2 : tensor<2x?x48xf32>
  }

  stream.executable private @rewrite_1_panels_48x16 {
    stream.executable.export public @rewrite_1_panels_48x16 workgroups() -> (index, index, index) {
      %count = arith.constant 2 : index
      %one = arith.constant 1 : index
      stream.return %count, %one, %one : index, index, index
    }
    builtin.module {
      func.func @rewrite_1_panels_48x16(%binding0: !stream.binding, %binding1: !stream.binding) attributes {tilegauge.flops = 0 : i64, tilegauge.bytes = 6144 : i64, translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
        %1 = arith.constant 0 : index
        %buffer0 = stream.binding.subspan %binding0[%1] : !stream.binding -> memref<768xf32>
        %buffer1 = stream.binding.subspan %binding1[%1] : !stream.binding -> memref<768xf32>
        %2 = stream.dispatch.workgroup.id[0] : index
        %3 = arith.constant 2 : index
        %4 = arith.remui %2, %3 : index
        %5 = arith.constant 8 : index
        %6 = arith.muli %4, %5 : index
        %7 = arith.divui %2, %3 : index
        %8 = arith.constant 48 : index
        %9 = arith.muli %2, %8 : index
        %10 = arith.muli %9, %5 : index
        %12 = arith.constant 1 : index
        scf.for %11 = %1 to %8 step %12 {
          %13 = arith.constant 16 : index
          %14 = arith.muli %11, %13 : index
          %15 = arith.addi %6, %14 : index
          %16 = vector.load %buffer0[%15] : memref<768xf32>, vector<8xf32>
          %17 = arith.muli %11, %5 : index
          %18 = arith.addi %10, %17 : index
          vector.store %16, %buffer1[%18] : memref<768xf32>, vector<8xf32>
        }
        return
      }
    }
  }

  stream.executable private @rewrite_1_packed_Dx16x48 {
    stream.executable.export public @rewrite_1_packed_Dx16x48 workgroups(%count: index) -> (index, index, index) {
    
      %one = arith.constant 1 : index
      stream.return %count, %one, %one : index, index, index
    }
    builtin.module {
      func.func @rewrite_1_packed_Dx16x48(%binding0: !stream.binding, %binding1: !stream.binding, %n0: index, %binding2: !stream.binding) attributes {tilegauge.flops = -1 : i64, tilegauge.bytes = -1 : i64, translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>} {
        %1 = arith.constant 0 : index
        %2 = arith.constant 96 : index
        %3 = arith.muli %2, %n0 : index
        %buffer0 = stream.binding.subspan %binding0[%1] : !stream.binding -> memref<?xf32>{%3}
        %buffer1 = stream.binding.subspan %binding1[%1] : !stream.binding -> memref<768xf32>
        %4 = arith.constant 32 : index
        %5 = arith.muli %4, %n0 : index
        %buffer2 = stream.binding.subspan %binding2[%1] : !stream.binding -> memref<?xf32>{%5}
        %6 = stream.dispatch.workgroup.id[0] : index
        %7 = arith.constant 2 : index
        %8 = arith.constant 23 : index
        %9 = arith.muli %7, %n0 : index
        %10 = arith.addi %8, %9 : index
        %11 = arith.constant 24 : index
        %12 = arith.divsi %10, %11 : index
        %13 = arith.muli %7, %12 : index
        %14 = arith.divui %6, %13 : index
        %15 = arith.divui %6, %7 : index
        %16 = arith.remui %15, %12 : index
        %17 = arith.constant 12 : index
        %18 = arith.constant 11 : index
        %19 = arith.constant -1 : index
        %20 = arith.addi %19, %12 : index
        %21 = arith.addi %20, %9 : index
        %22 = arith.divsi %21, %12 : index
        %23 = arith.addi %18, %22 : index
        %24 = arith.divsi %23, %17 : index
        %25 = arith.muli %17, %24 : index
        %26 = arith.muli %16, %25 : index
        %27 = arith.addi %26, %25 : index
        %28 = arith.minui %27, %9 : index
        %29 = arith.remui %6, %7 : index
        %30 = arith.constant 8 : index
        %31 = arith.muli %29, %30 : index
        %32 = arith.addi %31, %30 : index
        %33 = arith.constant 16 : index
        %34 = arith.minui %32, %33 : index
        scf.for %35 = %31 to %34 step %30 {
          %36 = arith.muli %14, %7 : index
          %37 = arith.divui %35, %30 : index
          %38 = arith.addi %36, %37 : index
          %39 = arith.constant 48 : index
          %40 = arith.muli %38, %39 : index
          %41 = arith.muli %40, %30 : index
          %42 = arith.addi %35, %30 : index
          %43 = arith.divui %42, %30 : index
          %44 = arith.addi %36, %43 : index
          %45 = arith.muli %44, %39 : index
          %46 = arith.muli %45, %30 : index
          scf.for %47 = %26 to %28 step %17 {
            %48 = arith.divsi %9, %17 : index
            %49 = arith.muli %17, %48 : index
            %50 = arith.cmpi ult, %47, %49 : index
            scf.if %50 {
              %52 = arith.constant 1 : index
              %53 = arith.addi %47, %52 : index
              %54 = arith.addi %47, %7 : index
              %55 = arith.constant 3 : index
              %56 = arith.addi %47, %55 : index
              %57 = arith.constant 4 : index
              %58 = arith.addi %47, %57 : index
              %59 = arith.constant 5 : index
              %60 = arith.addi %47, %59 : index
              %61 = arith.constant 6 : index
              %62 = arith.addi %47, %61 : index
              %63 = arith.constant 7 : index
              %64 = arith.addi %47, %63 : index
              %65 = arith.addi %47, %30 : index
              %66 = arith.constant 9 : index
              %67 = arith.addi %47, %66 : index
              %68 = arith.constant 10 : index
              %69 = arith.addi %47, %68 : index
              %70 = arith.addi %47, %18 : index
              %71 = arith.muli %47, %39 : index
              %72 = arith.muli %53, %39 : index
              %73 = arith.muli %54, %39 : index
              %74 = arith.muli %56, %39 : index
              %75 = arith.muli %58, %39 : index
              %76 = arith.muli %60, %39 : index
              %77 = arith.muli %62, %39 : index
              %78 = arith.muli %64, %39 : index
              %79 = arith.muli %65, %39 : index
              %80 = arith.muli %67, %39 : index
              %81 = arith.muli %69, %39 : index
              %82 = arith.muli %70, %39 : index
              %83 = arith.subi %47, %26 : index
              %84 = arith.divui %83, %17 : index
              %85 = arith.muli %84, %39 : index
              %86 = arith.constant dense<0.0> : vector<8xf32>
              %88:12 = scf.for %87 = %1 to %39 step %57 iter_args(%89 = %86, %90 = %86, %91 = %86, %92 = %86, %93 = %86, %94 = %86, %95 = %86, %96 = %86, %97 = %86, %98 = %86, %99 = %86, %100 = %86) -> (vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>) {
                %101 = arith.addi %71, %87 : index
                %102 = arith.addi %72, %87 : index
                %103 = arith.addi %73, %87 : index
                %104 = arith.addi %74, %87 : index
                %105 = arith.addi %75, %87 : index
                %106 = arith.addi %76, %87 : index
                %107 = arith.addi %77, %87 : index
                %108 = arith.addi %78, %87 : index
                %109 = arith.addi %79, %87 : index
                %110 = arith.addi %80, %87 : index
                %111 = arith.addi %81, %87 : index
                %112 = arith.addi %82, %87 : index
                %113 = arith.muli %87, %30 : index
                %114 = arith.addi %41, %113 : index
                %115 = arith.addi %85, %87 : index
                %116 = arith.constant 256 : index
                %117 = arith.muli %115, %116 : index
                %118 = arith.constant 1024 : index
                %119 = arith.divui %117, %118 : index
                %120 = arith.muli %119, %33 : index
                %121 = arith.addi %46, %120 : index
                memref.prefetch %buffer1[%121], read, locality<2>, data : memref<768xf32>
                %122 = vector.load %buffer1[%114] : memref<768xf32>, vector<8xf32>
                %123 = memref.load %buffer0[%101] : memref<?xf32>
                %124 = vector.broadcast %123 : f32 to vector<8xf32>
                %125 = vector.fma %124, %122, %89 : vector<8xf32>
                %126 = memref.load %buffer0[%102] : memref<?xf32>
                %127 = vector.broadcast %126 : f32 to vector<8xf32>
                %128 = vector.fma %127, %122, %90 : vector<8xf32>
                %129 = memref.load %buffer0[%103] : memref<?xf32>
                %130 = vector.broadcast %129 : f32 to vector<8xf32>
                %131 = vector.fma %130, %122, %91 : vector<8xf32>
                %132 = memref.load %buffer0[%104] : memref<?xf32>
                %133 = vector.broadcast %132 : f32 to vector<8xf32>
                %134 = vector.fma %133, %122, %92 : vector<8xf32>
                %135 = memref.load %buffer0[%105] : memref<?xf32>
                %136 = vector.broadcast %135 : f32 to vector<8xf32>
                %137 = vector.fma %136, %122, %93 : vector<8xf32>
                %138 = memref.load %buffer0[%106] : memref<?xf32>
                %139 = vector.broadcast %138 : f32 to vector<8xf32>
                %140 = vector.fma %139, %122, %94 : vector<8xf32>
                %141 = memref.load %buffer0[%107] : memref<?xf32>
                %142 = vector.broadcast %141 : f32 to vector<8xf32>
                %143 = vector.fma %142, %122, %95 : vector<8xf32>
                %144 = memref.load %buffer0[%108] : memref<?xf32>
                %145 = vector.broadcast %144 : f32 to vector<8xf32>
                %146 = vector.fma %145, %122, %96 : vector<8xf32>
                %147 = memref.load %buffer0[%109] : memref<?xf32>
                %148 = vector.broadcast %147 : f32 to vector<8xf32>
                %149 = vector.fma %148, %122, %97 : vector<8xf32>
                %150 = memref.load %buffer0[%110] : memref<?xf32>
                %151 = vector.broadcast %150 : f32 to vector<8xf32>
                %152 = vector.fma %151, %122, %98 : vector<8xf32>
                %153 = memref.load %buffer0[%111] : memref<?xf32>
                %154 = vector.broadcast %153 : f32 to vector<8xf32>
                %155 = vector.fma %154, %122, %99 : vector<8xf32>
                %156 = memref.load %buffer0[%112] : memref<?xf32>
                %157 = vector.broadcast %156 : f32 to vector<8xf32>
                %158 = vector.fma %157, %122, %100 : vector<8xf32>
                %159 = arith.addi %101, %52 : index
                %160 = arith.addi %102, %52 : index
                %161 = arith.addi %103, %52 : index
                %162 = arith.addi %104, %52 : index
                %163 = arith.addi %105, %52 : index
                %164 = arith.addi %106, %52 : index
                %165 = arith.addi %107, %52 : index
                %166 = arith.addi %108, %52 : index
                %167 = arith.addi %109, %52 : index
                %168 = arith.addi %110, %52 : index
                %169 = arith.addi %111, %52 : index
                %170 = arith.addi %112, %52 : index
                %171 = arith.addi %114, %30 : index
                %172 = vector.load %buffer1[%171] : memref<768xf32>, vector<8xf32>
                %173 = memref.load %buffer0[%159] : memref<?xf32>
                %174 = vector.broadcast %173 : f32 to vector<8xf32>
                %175 = vector.fma %174, %172, %125 : vector<8xf32>
                %176 = memref.load %buffer0[%160] : memref<?xf32>
                %177 = vector.broadcast %176 : f32 to vector<8xf32>
                %178 = vector.fma %177, %172, %128 : vector<8xf32>
                %179 = memref.load %buffer0[%161] : memref<?xf32>
                %180 = vector.broadcast %179 : f32 to vector<8xf32>
                %181 = vector.fma %180, %172, %131 : vector<8xf32>
                %182 = memref.load %buffer0[%162] : memref<?xf32>
                %183 = vector.broadcast %182 : f32 to vector<8xf32>
                %184 = vector.fma %183, %172, %134 : vector<8xf32>
                %185 = memref.load %buffer0[%163] : memref<?xf32>
                %186 = vector.broadcast %185 : f32 to vector<8xf32>
                %187 = vector.fma %186, %172, %137 : vector<8xf32>
                %188 = memref.load %buffer0[%164] : memref<?xf32>
                %189 = vector.broadcast %188 : f32 to vector<8xf32>
                %190 = vector.fma %189, %172, %140 : vector<8xf32>
                %191 = memref.load %buffer0[%165] : memref<?xf32>
                %192 = vector.broadcast %191 : f32 to vector<8xf32>
                %193 = vector.fma %192, %172, %143 : vector<8xf32>
                %194 = memref.load %buffer0[%166] : memref<?xf32>
                %195 = vector.broadcast %194 : f32 to vector<8xf32>
                %196 = vector.fma %195, %172, %146 : vector<8xf32>
                %197 = memref.load %buffer0[%167] : memref<?xf32>
                %198 = vector.broadcast %197 : f32 to vector<8xf32>
                %199 = vector.fma %198, %172, %149 : vector<8xf32>
                %200 = memref.load %buffer0[%168] : memref<?xf32>
                %201 = vector.broadcast %200 : f32 to vector<8xf32>
                %202 = vector.fma %201, %172, %152 : vector<8xf32>
                %203 = memref.load %buffer0[%169] : memref<?xf32>
                %204 = vector.broadcast %203 : f32 to vector<8xf32>
                %205 = vector.fma %204, %172, %155 : vector<8xf32>
                %206 = memref.load %buffer0[%170] : memref<?xf32>
                %207 = vector.broadcast %206 : f32 to vector<8xf32>
                %208 = vector.fma %207, %172, %158 : vector<8xf32>
                %209 = arith.addi %101, %7 : index
                %210 = arith.addi %102, %7 : index
                %211 = arith.addi %103, %7 : index
                %212 = arith.addi %104, %7 : index
                %213 = arith.addi %105, %7 : index
                %214 = arith.addi %106, %7 : index
                %215 = arith.addi %107, %7 : index
                %216 = arith.addi %108, %7 : index
                %217 = arith.addi %109, %7 : index
                %218 = arith.addi %110, %7 : index
                %219 = arith.addi %111, %7 : index
                %220 = arith.addi %112, %7 : index
                %221 = arith.addi %114, %33 : index
                %222 = vector.load %buffer1[%221] : memref<768xf32>, vector<8xf32>
                %223 = memref.load %buffer0[%209] : memref<?xf32>
                %224 = vector.broadcast %223 : f32 to vector<8xf32>
                %225 = vector.fma %224, %222, %175 : vector<8xf32>
                %226 = memref.load %buffer0[%210] : memref<?xf32>
                %227 = vector.broadcast %226 : f32 to vector<8xf32>
                %228 = vector.fma %227, %222, %178 : vector<8xf32>
                %229 = memref.load %buffer0[%211] : memref<?xf32>
                %230 = vector.broadcast %229 : f32 to vector<8xf32>
                %231 = vector.fma %230, %222, %181 : vector<8xf32>
                %232 = memref.load %buffer0[%212] : memref<?xf32>
                %233 = vector.broadcast %232 : f32 to vector<8xf32>
                %234 = vector.fma %233, %222, %184 : vector<8xf32>
                %235 = memref.load %buffer0[%213] : memref<?xf32>
                %236 = vector.broadcast %235 : f32 to vector<8xf32>
                %237 = vector.fma %236, %222, %187 : vector<8xf32>
                %238 = memref.load %buffer0[%214] : memref<?xf32>
                %239 = vector.broadcast %238 : f32 to vector<8xf32>
                %240 = vector.fma %239, %222, %190 : vector<8xf32>
                %241 = memref.load %buffer0[%215] : memref<?xf32>
                %242 = vector.broadcast %241 : f32 to vector<8xf32>
                %243 = vector.fma %242, %222, %193 : vector<8xf32>
                %244 = memref.load %buffer0[%216] : memref<?xf32>
                %245 = vector.broadcast %244 : f32 to vector<8xf32>
                %246 = vector.fma %245, %222, %196 : vector<8xf32>
                %247 = memref.load %buffer0[%217] : memref<?xf32>
                %248 = vector.broadcast %247 : f32 to vector<8xf32>
                %249 = vector.fma %248, %222, %199 : vector<8xf32>
                %250 = memref.load %buffer0[%218] : memref<?xf32>
                %251 = vector.broadcast %250 : f32 to vector<8xf32>
                %252 = vector.fma %251, %222, %202 : vector<8xf32>
                %253 = memref.load %buffer0[%219] : memref<?xf32>
                %254 = vector.broadcast %253 : f32 to vector<8xf32>
                %255 = vector.fma %254, %222, %205 : vector<8xf32>
                %256 = memref.load %buffer0[%220] : memref<?xf32>
                %257 = vector.broadcast %256 : f32 to vector<8xf32>
                %258 = vector.fma %257, %222, %208 : vector<8xf32>
                %259 = arith.addi %101, %55 : index
                %260 = arith.addi %102, %55 : index
                %261 = arith.addi %103, %55 : index
                %262 = arith.addi %104, %55 : index
                %263 = arith.addi %105, %55 : index
                %264 = arith.addi %106, %55 : index
                %265 = arith.addi %107, %55 : index
                %266 = arith.addi %108, %55 : index
                %267 = arith.addi %109, %55 : index
                %268 = arith.addi %110, %55 : index
                %269 = arith.addi %111, %55 : index
                %270 = arith.addi %112, %55 : index
                %271 = arith.addi %114, %11 : index
                %272 = vector.load %buffer1[%271] : memref<768xf32>, vector<8xf32>
                %273 = memref.load %buffer0[%259] : memref<?xf32>
                %274 = vector.broadcast %273 : f32 to vector<8xf32>
                %275 = vector.fma %274, %272, %225 : vector<8xf32>
                %276 = memref.load %buffer0[%260] : memref<?xf32>
                %277 = vector.broadcast %276 : f32 to vector<8xf32>
                %278 = vector.fma %277, %272, %228 : vector<8xf32>
                %279 = memref.load %buffer0[%261] : memref<?xf32>
                %280 = vector.broadcast %279 : f32 to vector<8xf32>
                %281 = vector.fma %280, %272, %231 : vector<8xf32>
                %282 = memref.load %buffer0[%262] : memref<?xf32>
                %283 = vector.broadcast %282 : f32 to vector<8xf32>
                %284 = vector.fma %283, %272, %234 : vector<8xf32>
                %285 = memref.load %buffer0[%263] : memref<?xf32>
                %286 = vector.broadcast %285 : f32 to vector<8xf32>
                %287 = vector.fma %286, %272, %237 : vector<8xf32>
                %288 = memref.load %buffer0[%264] : memref<?xf32>
                %289 = vector.broadcast %288 : f32 to vector<8xf32>
                %290 = vector.fma %289, %272, %240 : vector<8xf32>
                %291 = memref.load %buffer0[%265] : memref<?xf32>
                %292 = vector.broadcast %291 : f32 to vector<8xf32>
                %293 = vector.fma %292, %272, %243 : vector<8xf32>
                %294 = memref.load %buffer0[%266] : memref<?xf32>
                %295 = vector.broadcast %294 : f32 to vector<8xf32>
                %296 = vector.fma %295, %272, %246 : vector<8xf32>
                %297 = memref.load %buffer0[%267] : memref<?xf32>
                %298 = vector.broadcast %297 : f32 to vector<8xf32>
                %299 = vector.fma %298, %272, %249 : vector<8xf32>
                %300 = memref.load %buffer0[%268] : memref<?xf32>
                %301 = vector.broadcast %300 : f32 to vector<8xf32>
                %302 = vector.fma %301, %272, %252 : vector<8xf32>
                %303 = memref.load %buffer0[%269] : memref<?xf32>
                %304 = vector.broadcast %303 : f32 to vector<8xf32>
                %305 = vector.fma %304, %272, %255 : vector<8xf32>
                %306 = memref.load %buffer0[%270] : memref<?xf32>
                %307 = vector.broadcast %306 : f32 to vector<8xf32>
                %308 = vector.fma %307, %272, %258 : vector<8xf32>
                scf.yield %275, %278, %281, %284, %287, %290, %293, %296, %299, %302, %305, %308 : vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>
              }
              %309 = arith.muli %47, %33 : index
              %310 = arith.addi %309, %35 : index
              vector.store %88#0, %buffer2[%310] : memref<?xf32>, vector<8xf32>
              %311 = arith.muli %53, %33 : index
              %312 = arith.addi %311, %35 : index
              vector.store %88#1, %buffer2[%312] : memref<?xf32>, vector<8xf32>
              %313 = arith.muli %54, %33 : index
              %314 = arith.addi %313, %35 : index
              vector.store %88#2, %buffer2[%314] : memref<?xf32>, vector<8xf32>
              %315 = arith.muli %56, %33 : index
              %316 = arith.addi %315, %35 : index
              vector.store %88#3, %buffer2[%316] : memref<?xf32>, vector<8xf32>
              %317 = arith.muli %58, %33 : index
              %318 = arith.addi %317, %35 : index
              vector.store %88#4, %buffer2[%318] : memref<?xf32>, vector<8xf32>
              %319 = arith.muli %60, %33 : index
              %320 = arith.addi %319, %35 : index
              vector.store %88#5, %buffer2[%320] : memref<?xf32>, vector<8xf32>
              %321 = arith.muli %62, %33 : index
              %322 = arith.addi %321, %35 : index
              vector.store %88#6, %buffer2[%322] : memref<?xf32>, vector<8xf32>
              %323 = arith.muli %64, %33 : index
              %324 = arith.addi %323, %35 : index
              vector.store %88#7, %buffer2[%324] : memref<?xf32>, vector<8xf32>
              %325 = arith.muli %65, %33 : index
              %326 = arith.addi %325, %35 : index
              vector.store %88#8, %buffer2[%326] : memref<?xf32>, vector<8xf32>
              %327 = arith.muli %67, %33 : index
              %328 = arith.addi %327, %35 : index
              vector.store %88#9, %buffer2[%328] : memref<?xf32>, vector<8xf32>
              %329 = arith.muli %69, %33 : index
              %330 = arith.addi %329, %35 : index
              vector.store %88#10, %buffer2[%330] : memref<?xf32>, vector<8xf32>
              %331 = arith.muli %70, %33 : index
              %332 = arith.addi %331, %35 : index
              vector.store %88#11, %buffer2[%332] : memref<?xf32>, vector<8xf32>
            }
            else {
              %333 = arith.constant -12 : index
              %334 = arith.muli %333, %48 : index
              %335 = arith.addi %334, %9 : index
              %336 = arith.divsi %335, %33 : index
              %337 = arith.muli %33, %336 : index
              %338 = arith.addi %47, %337 : index
              %339 = arith.divsi %335, %30 : index
              %340 = arith.constant -2 : index
              %341 = arith.divsi %339, %7 : index
              %342 = arith.muli %340, %341 : index
              %343 = arith.addi %339, %342 : index
              %344 = arith.cmpi ult, %1, %343 : index
              scf.if %344 {
                %346 = arith.constant 1 : index
                %347 = arith.addi %338, %346 : index
                %348 = arith.addi %338, %7 : index
                %349 = arith.constant 3 : index
                %350 = arith.addi %338, %349 : index
                %351 = arith.constant 4 : index
                %352 = arith.addi %338, %351 : index
                %353 = arith.constant 5 : index
                %354 = arith.addi %338, %353 : index
                %355 = arith.constant 6 : index
                %356 = arith.addi %338, %355 : index
                %357 = arith.constant 7 : index
                %358 = arith.addi %338, %357 : index
                %359 = arith.muli %338, %39 : index
                %360 = arith.muli %347, %39 : index
                %361 = arith.muli %348, %39 : index
                %362 = arith.muli %350, %39 : index
                %363 = arith.muli %352, %39 : index
                %364 = arith.muli %354, %39 : index
                %365 = arith.muli %356, %39 : index
                %366 = arith.muli %358, %39 : index
                %367 = arith.subi %338, %26 : index
                %368 = arith.divui %367, %17 : index
                %369 = arith.muli %368, %39 : index
                %370 = arith.constant dense<0.0> : vector<8xf32>
                %372:8 = scf.for %371 = %1 to %39 step %351 iter_args(%373 = %370, %374 = %370, %375 = %370, %376 = %370, %377 = %370, %378 = %370, %379 = %370, %380 = %370) -> (vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>) {
                  %381 = arith.addi %359, %371 : index
                  %382 = arith.addi %360, %371 : index
                  %383 = arith.addi %361, %371 : index
                  %384 = arith.addi %362, %371 : index
                  %385 = arith.addi %363, %371 : index
                  %386 = arith.addi %364, %371 : index
                  %387 = arith.addi %365, %371 : index
                  %388 = arith.addi %366, %371 : index
                  %389 = arith.muli %371, %30 : index
                  %390 = arith.addi %41, %389 : index
                  %391 = arith.addi %369, %371 : index
                  %392 = arith.constant 256 : index
                  %393 = arith.muli %391, %392 : index
                  %394 = arith.constant 1024 : index
                  %395 = arith.divui %393, %394 : index
                  %396 = arith.muli %395, %33 : index
                  %397 = arith.addi %46, %396 : index
                  memref.prefetch %buffer1[%397], read, locality<2>, data : memref<768xf32>
                  %398 = vector.load %buffer1[%390] : memref<768xf32>, vector<8xf32>
                  %399 = memref.load %buffer0[%381] : memref<?xf32>
                  %400 = vector.broadcast %399 : f32 to vector<8xf32>
                  %401 = vector.fma %400, %398, %373 : vector<8xf32>
                  %402 = memref.load %buffer0[%382] : memref<?xf32>
                  %403 = vector.broadcast %402 : f32 to vector<8xf32>
                  %404 = vector.fma %403, %398, %374 : vector<8xf32>
                  %405 = memref.load %buffer0[%383] : memref<?xf32>
                  %406 = vector.broadcast %405 : f32 to vector<8xf32>
                  %407 = vector.fma %406, %398, %375 : vector<8xf32>
                  %408 = memref.load %buffer0[%384] : memref<?xf32>
                  %409 = vector.broadcast %408 : f32 to vector<8xf32>
                  %410 = vector.fma %409, %398, %376 : vector<8xf32>
                  %411 = memref.load %buffer0[%385] : memref<?xf32>
                  %412 = vector.broadcast %411 : f32 to vector<8xf32>
                  %413 = vector.fma %412, %398, %377 : vector<8xf32>
                  %414 = memref.load %buffer0[%386] : memref<?xf32>
                  %415 = vector.broadcast %414 : f32 to vector<8xf32>
                  %416 = vector.fma %415, %398, %378 : vector<8xf32>
                  %417 = memref.load %buffer0[%387] : memref<?xf32>
                  %418 = vector.broadcast %417 : f32 to vector<8xf32>
                  %419 = vector.fma %418, %398, %379 : vector<8xf32>
                  %420 = memref.load %buffer0[%388] : memref<?xf32>
                  %421 = vector.broadcast %420 : f32 to vector<8xf32>
                  %422 = vector.fma %421, %398, %380 : vector<8xf32>
                  %423 = arith.addi %381, %346 : index
                  %424 = arith.addi %382, %346 : index
                  %425 = arith.addi %383, %346 : index
                  %426 = arith.addi %384, %346 : index
                  %427 = arith.addi %385, %346 : index
                  %428 = arith.addi %386, %346 : index
                  %429 = arith.addi %387, %346 : index
                  %430 = arith.addi %388, %346 : index
                  %431 = arith.addi %390, %30 : index
                  %432 = vector.load %buffer1[%431] : memref<768xf32>, vector<8xf32>
                  %433 = memref.load %buffer0[%423] : memref<?xf32>
                  %434 = vector.broadcast %433 : f32 to vector<8xf32>
                  %435 = vector.fma %434, %432, %401 : vector<8xf32>
                  %436 = memref.load %buffer0[%424] : memref<?xf32>
                  %437 = vector.broadcast %436 : f32 to vector<8xf32>
                  %438 = vector.fma %437, %432, %404 : vector<8xf32>
                  %439 = memref.load %buffer0[%425] : memref<?xf32>
                  %440 = vector.broadcast %439 : f32 to vector<8xf32>
                  %441 = vector.fma %440, %432, %407 : vector<8xf32>
                  %442 = memref.load %buffer0[%426] : memref<?xf32>
                  %443 = vector.broadcast %442 : f32 to vector<8xf32>
                  %444 = vector.fma %443, %432, %410 : vector<8xf32>
                  %445 = memref.load %buffer0[%427] : memref<?xf32>
                  %446 = vector.broadcast %445 : f32 to vector<8xf32>
                  %447 = vector.fma %446, %432, %413 : vector<8xf32>
                  %448 = memref.load %buffer0[%428] : memref<?xf32>
                  %449 = vector.broadcast %448 : f32 to vector<8xf32>
                  %450 = vector.fma %449, %432, %416 : vector<8xf32>
                  %451 = memref.load %buffer0[%429] : memref<?xf32>
                  %452 = vector.broadcast %451 : f32 to vector<8xf32>
                  %453 = vector.fma %452, %432, %419 : vector<8xf32>
                  %454 = memref.load %buffer0[%430] : memref<?xf32>
                  %455 = vector.broadcast %454 : f32 to vector<8xf32>
                  %456 = vector.fma %455, %432, %422 : vector<8xf32>
                  %457 = arith.addi %381, %7 : index
                  %458 = arith.addi %382, %7 : index
                  %459 = arith.addi %383, %7 : index
                  %460 = arith.addi %384, %7 : index
                  %461 = arith.addi %385, %7 : index
                  %462 = arith.addi %386, %7 : index
                  %463 = arith.addi %387, %7 : index
                  %464 = arith.addi %388, %7 : index
                  %465 = arith.addi %390, %33 : index
                  %466 = vector.load %buffer1[%465] : memref<768xf32>, vector<8xf32>
                  %467 = memref.load %buffer0[%457] : memref<?xf32>
                  %468 = vector.broadcast %467 : f32 to vector<8xf32>
                  %469 = vector.fma %468, %466, %435 : vector<8xf32>
                  %470 = memref.load %buffer0[%458] : memref<?xf32>
                  %471 = vector.broadcast %470 : f32 to vector<8xf32>
                  %472 = vector.fma %471, %466, %438 : vector<8xf32>
                  %473 = memref.load %buffer0[%459] : memref<?xf32>
                  %474 = vector.broadcast %473 : f32 to vector<8xf32>
                  %475 = vector.fma %474, %466, %441 : vector<8xf32>
                  %476 = memref.load %buffer0[%460] : memref<?xf32>
                  %477 = vector.broadcast %476 : f32 to vector<8xf32>
                  %478 = vector.fma %477, %466, %444 : vector<8xf32>
                  %479 = memref.load %buffer0[%461] : memref<?xf32>
                  %480 = vector.broadcast %479 : f32 to vector<8xf32>
                  %481 = vector.fma %480, %466, %447 : vector<8xf32>
                  %482 = memref.load %buffer0[%462] : memref<?xf32>
                  %483 = vector.broadcast %482 : f32 to vector<8xf32>
                  %484 = vector.fma %483, %466, %450 : vector<8xf32>
                  %485 = memref.load %buffer0[%463] : memref<?xf32>
                  %486 = vector.broadcast %485 : f32 to vector<8xf32>
                  %487 = vector.fma %486, %466, %453 : vector<8xf32>
                  %488 = memref.load %buffer0[%464] : memref<?xf32>
                  %489 = vector.broadcast %488 : f32 to vector<8xf32>
                  %490 = vector.fma %489, %466, %456 : vector<8xf32>
                  %491 = arith.addi %381, %349 : index
                  %492 = arith.addi %382, %349 : index
                  %493 = arith.addi %383, %349 : index
                  %494 = arith.addi %384, %349 : index
                  %495 = arith.addi %385, %349 : index
                  %496 = arith.addi %386, %349 : index
                  %497 = arith.addi %387, %349 : index
                  %498 = arith.addi %388, %349 : index
                  %499 = arith.addi %390, %11 : index
                  %500 = vector.load %buffer1[%499] : memref<768xf32>, vector<8xf32>
                  %501 = memref.load %buffer0[%491] : memref<?xf32>
                  %502 = vector.broadcast %501 : f32 to vector<8xf32>
                  %503 = vector.fma %502, %500, %469 : vector<8xf32>
                  %504 = memref.load %buffer0[%492] : memref<?xf32>
                  %505 = vector.broadcast %504 : f32 to vector<8xf32>
                  %506 = vector.fma %505, %500, %472 : vector<8xf32>
                  %507 = memref.load %buffer0[%493] : memref<?xf32>
                  %508 = vector.broadcast %507 : f32 to vector<8xf32>
                  %509 = vector.fma %508, %500, %475 : vector<8xf32>
                  %510 = memref.load %buffer0[%494] : memref<?xf32>
                  %511 = vector.broadcast %510 : f32 to vector<8xf32>
                  %512 = vector.fma %511, %500, %478 : vector<8xf32>
                  %513 = memref.load %buffer0[%495] : memref<?xf32>
                  %514 = vector.broadcast %513 : f32 to vector<8xf32>
                  %515 = vector.fma %514, %500, %481 : vector<8xf32>
                  %516 = memref.load %buffer0[%496] : memref<?xf32>
                  %517 = vector.broadcast %516 : f32 to vector<8xf32>
                  %518 = vector.fma %517, %500, %484 : vector<8xf32>
                  %519 = memref.load %buffer0[%497] : memref<?xf32>
                  %520 = vector.broadcast %519 : f32 to vector<8xf32>
                  %521 = vector.fma %520, %500, %487 : vector<8xf32>
                  %522 = memref.load %buffer0[%498] : memref<?xf32>
                  %523 = vector.broadcast %522 : f32 to vector<8xf32>
                  %524 = vector.fma %523, %500, %490 : vector<8xf32>
                  scf.yield %503, %506, %509, %512, %515, %518, %521, %524 : vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>
                }
                %525 = arith.muli %338, %33 : index
                %526 = arith.addi %525, %35 : index
                vector.store %372#0, %buffer2[%526] : memref<?xf32>, vector<8xf32>
                %527 = arith.muli %347, %33 : index
                %528 = arith.addi %527, %35 : index
                vector.store %372#1, %buffer2[%528] : memref<?xf32>, vector<8xf32>
                %529 = arith.muli %348, %33 : index
                %530 = arith.addi %529, %35 : index
                vector.store %372#2, %buffer2[%530] : memref<?xf32>, vector<8xf32>
                %531 = arith.muli %350, %33 : index
                %532 = arith.addi %531, %35 : index
                vector.store %372#3, %buffer2[%532] : memref<?xf32>, vector<8xf32>
                %533 = arith.muli %352, %33 : index
                %534 = arith.addi %533, %35 : index
                vector.store %372#4, %buffer2[%534] : memref<?xf32>, vector<8xf32>
                %535 = arith.muli %354, %33 : index
                %536 = arith.addi %535, %35 : index
                vector.store %372#5, %buffer2[%536] : memref<?xf32>, vector<8xf32>
                %537 = arith.muli %356, %33 : index
                %538 = arith.addi %537, %35 : index
                vector.store %372#6, %buffer2[%538] : memref<?xf32>, vector<8xf32>
                %539 = arith.muli %358, %33 : index
                %540 = arith.addi %539, %35 : index
                vector.store %372#7, %buffer2[%540] : memref<?xf32>, vector<8xf32>
              }
              else {
              }
              %541 = arith.muli %30, %339 : index
              %542 = arith.addi %47, %541 : index
              %543 = arith.constant 4 : index
              %544 = arith.divsi %335, %543 : index
              %545 = arith.divsi %544, %7 : index
              %546 = arith.muli %340, %545 : index
              %547 = arith.addi %544, %546 : index
              %548 = arith.cmpi ult, %1, %547 : index
              scf.if %548 {
                %550 = arith.constant 1 : index
                %551 = arith.addi %542, %550 : index
                %552 = arith.addi %542, %7 : index
                %553 = arith.constant 3 : index
                %554 = arith.addi %542, %553 : index
                %555 = arith.muli %542, %39 : index
                %556 = arith.muli %551, %39 : index
                %557 = arith.muli %552, %39 : index
                %558 = arith.muli %554, %39 : index
                %559 = arith.subi %542, %26 : index
                %560 = arith.divui %559, %17 : index
                %561 = arith.muli %560, %39 : index
                %562 = arith.constant dense<0.0> : vector<8xf32>
                %564:4 = scf.for %563 = %1 to %39 step %543 iter_args(%565 = %562, %566 = %562, %567 = %562, %568 = %562) -> (vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>) {
                  %569 = arith.addi %555, %563 : index
                  %570 = arith.addi %556, %563 : index
                  %571 = arith.addi %557, %563 : index
                  %572 = arith.addi %558, %563 : index
                  %573 = arith.muli %563, %30 : index
                  %574 = arith.addi %41, %573 : index
                  %575 = arith.addi %561, %563 : index
                  %576 = arith.constant 256 : index
                  %577 = arith.muli %575, %576 : index
                  %578 = arith.constant 1024 : index
                  %579 = arith.divui %577, %578 : index
                  %580 = arith.muli %579, %33 : index
                  %581 = arith.addi %46, %580 : index
                  memref.prefetch %buffer1[%581], read, locality<2>, data : memref<768xf32>
                  %582 = vector.load %buffer1[%574] : memref<768xf32>, vector<8xf32>
                  %583 = memref.load %buffer0[%569] : memref<?xf32>
                  %584 = vector.broadcast %583 : f32 to vector<8xf32>
                  %585 = vector.fma %584, %582, %565 : vector<8xf32>
                  %586 = memref.load %buffer0[%570] : memref<?xf32>
                  %587 = vector.broadcast %586 : f32 to vector<8xf32>
                  %588 = vector.fma %587, %582, %566 : vector<8xf32>
                  %589 = memref.load %buffer0[%571] : memref<?xf32>
                  %590 = vector.broadcast %589 : f32 to vector<8xf32>
                  %591 = vector.fma %590, %582, %567 : vector<8xf32>
                  %592 = memref.load %buffer0[%572] : memref<?xf32>
                  %593 = vector.broadcast %592 : f32 to vector<8xf32>
                  %594 = vector.fma %593, %582, %568 : vector<8xf32>
                  %595 = arith.addi %569, %550 : index
                  %596 = arith.addi %570, %550 : index
                  %597 = arith.addi %571, %550 : index
                  %598 = arith.addi %572, %550 : index
                  %599 = arith.addi %574, %30 : index
                  %600 = vector.load %buffer1[%599] : memref<768xf32>, vector<8xf32>
                  %601 = memref.load %buffer0[%595] : memref<?xf32>
                  %602 = vector.broadcast %601 : f32 to vector<8xf32>
                  %603 = vector.fma %602, %600, %585 : vector<8xf32>
                  %604 = memref.load %buffer0[%596] : memref<?xf32>
                  %605 = vector.broadcast %604 : f32 to vector<8xf32>
                  %606 = vector.fma %605, %600, %588 : vector<8xf32>
                  %607 = memref.load %buffer0[%597] : memref<?xf32>
                  %608 = vector.broadcast %607 : f32 to vector<8xf32>
                  %609 = vector.fma %608, %600, %591 : vector<8xf32>
                  %610 = memref.load %buffer0[%598] : memref<?xf32>
                  %611 = vector.broadcast %610 : f32 to vector<8xf32>
                  %612 = vector.fma %611, %600, %594 : vector<8xf32>
                  %613 = arith.addi %569, %7 : index
                  %614 = arith.addi %570, %7 : index
                  %615 = arith.addi %571, %7 : index
                  %616 = arith.addi %572, %7 : index
                  %617 = arith.addi %574, %33 : index
                  %618 = vector.load %buffer1[%617] : memref<768xf32>, vector<8xf32>
                  %619 = memref.load %buffer0[%613] : memref<?xf32>
                  %620 = vector.broadcast %619 : f32 to vector<8xf32>
                  %621 = vector.fma %620, %618, %603 : vector<8xf32>
                  %622 = memref.load %buffer0[%614] : memref<?xf32>
                  %623 = vector.broadcast %622 : f32 to vector<8xf32>
                  %624 = vector.fma %623, %618, %606 : vector<8xf32>
                  %625 = memref.load %buffer0[%615] : memref<?xf32>
                  %626 = vector.broadcast %625 : f32 to vector<8xf32>
                  %627 = vector.fma %626, %618, %609 : vector<8xf32>
                  %628 = memref.load %buffer0[%616] : memref<?xf32>
                  %629 = vector.broadcast %628 : f32 to vector<8xf32>
                  %630 = vector.fma %629, %618, %612 : vector<8xf32>
                  %631 = arith.addi %569, %553 : index
                  %632 = arith.addi %570, %553 : index
                  %633 = arith.addi %571, %553 : index
                  %634 = arith.addi %572, %553 : index
                  %635 = arith.addi %574, %11 : index
                  %636 = vector.load %buffer1[%635] : memref<768xf32>, vector<8xf32>
                  %637 = memref.load %buffer0[%631] : memref<?xf32>
                  %638 = vector.broadcast %637 : f32 to vector<8xf32>
                  %639 = vector.fma %638, %636, %621 : vector<8xf32>
                  %640 = memref.load %buffer0[%632] : memref<?xf32>
                  %641 = vector.broadcast %640 : f32 to vector<8xf32>
                  %642 = vector.fma %641, %636, %624 : vector<8xf32>
                  %643 = memref.load %buffer0[%633] : memref<?xf32>
                  %644 = vector.broadcast %643 : f32 to vector<8xf32>
                  %645 = vector.fma %644, %636, %627 : vector<8xf32>
                  %646 = memref.load %buffer0[%634] : memref<?xf32>
                  %647 = vector.broadcast %646 : f32 to vector<8xf32>
                  %648 = vector.fma %647, %636, %630 : vector<8xf32>
                  scf.yield %639, %642, %645, %648 : vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>
                }
                %649 = arith.muli %542, %33 : index
                %650 = arith.addi %649, %35 : index
                vector.store %564#0, %buffer2[%650] : memref<?xf32>, vector<8xf32>
                %651 = arith.muli %551, %33 : index
                %652 = arith.addi %651, %35 : index
                vector.store %564#1, %buffer2[%652] : memref<?xf32>, vector<8xf32>
                %653 = arith.muli %552, %33 : index
                %654 = arith.addi %653, %35 : index
                vector.store %564#2, %buffer2[%654] : memref<?xf32>, vector<8xf32>
                %655 = arith.muli %554, %33 : index
                %656 = arith.addi %655, %35 : index
                vector.store %564#3, %buffer2[%656] : memref<?xf32>, vector<8xf32>
              }
              else {
              }
              %657 = arith.muli %543, %544 : index
              %658 = arith.addi %47, %657 : index
              %659 = arith.constant -6 : index
              %660 = arith.muli %659, %48 : index
              %661 = arith.addi %660, %n0 : index
              %662 = arith.divsi %661, %7 : index
              %663 = arith.muli %340, %662 : index
              %664 = arith.addi %663, %660 : index
              %665 = arith.addi %664, %n0 : index
              %666 = arith.cmpi ult, %1, %665 : index
              scf.if %666 {
                %668 = arith.constant 1 : index
                %669 = arith.addi %658, %668 : index
                %670 = arith.muli %658, %39 : index
                %671 = arith.muli %669, %39 : index
                %672 = arith.subi %658, %26 : index
                %673 = arith.divui %672, %17 : index
                %674 = arith.muli %673, %39 : index
                %675 = arith.constant dense<0.0> : vector<8xf32>
                %677:2 = scf.for %676 = %1 to %39 step %543 iter_args(%678 = %675, %679 = %675) -> (vector<8xf32>, vector<8xf32>) {
                  %680 = arith.addi %670, %676 : index
                  %681 = arith.addi %671, %676 : index
                  %682 = arith.muli %676, %30 : index
                  %683 = arith.addi %41, %682 : index
                  %684 = arith.addi %674, %676 : index
                  %685 = arith.constant 256 : index
                  %686 = arith.muli %684, %685 : index
                  %687 = arith.constant 1024 : index
                  %688 = arith.divui %686, %687 : index
                  %689 = arith.muli %688, %33 : index
                  %690 = arith.addi %46, %689 : index
                  memref.prefetch %buffer1[%690], read, locality<2>, data : memref<768xf32>
                  %691 = vector.load %buffer1[%683] : memref<768xf32>, vector<8xf32>
                  %692 = memref.load %buffer0[%680] : memref<?xf32>
                  %693 = vector.broadcast %692 : f32 to vector<8xf32>
                  %694 = vector.fma %693, %691, %678 : vector<8xf32>
                  %695 = memref.load %buffer0[%681] : memref<?xf32>
                  %696 = vector.broadcast %695 : f32 to vector<8xf32>
                  %697 = vector.fma %696, %691, %679 : vector<8xf32>
                  %698 = arith.addi %680, %668 : index
                  %699 = arith.addi %681, %668 : index
                  %700 = arith.addi %683, %30 : index
                  %701 = vector.load %buffer1[%700] : memref<768xf32>, vector<8xf32>
                  %702 = memref.load %buffer0[%698] : memref<?xf32>
                  %703 = vector.broadcast %702 : f32 to vector<8xf32>
                  %704 = vector.fma %703, %701, %694 : vector<8xf32>
                  %705 = memref.load %buffer0[%699] : memref<?xf32>
                  %706 = vector.broadcast %705 : f32 to vector<8xf32>
                  %707 = vector.fma %706, %701, %697 : vector<8xf32>
                  %708 = arith.addi %680, %7 : index
                  %709 = arith.addi %681, %7 : index
                  %710 = arith.addi %683, %33 : index
                  %711 = vector.load %buffer1[%710] : memref<768xf32>, vector<8xf32>
                  %712 = memref.load %buffer0[%708] : memref<?xf32>
                  %713 = vector.broadcast %712 : f32 to vector<8xf32>
                  %714 = vector.fma %713, %711, %704 : vector<8xf32>
                  %715 = memref.load %buffer0[%709] : memref<?xf32>
                  %716 = vector.broadcast %715 : f32 to vector<8xf32>
                  %717 = vector.fma %716, %711, %707 : vector<8xf32>
                  %718 = arith.constant 3 : index
                  %719 = arith.addi %680, %718 : index
                  %720 = arith.addi %681, %718 : index
                  %721 = arith.addi %683, %11 : index
                  %722 = vector.load %buffer1[%721] : memref<768xf32>, vector<8xf32>
                  %723 = memref.load %buffer0[%719] : memref<?xf32>
                  %724 = vector.broadcast %723 : f32 to vector<8xf32>
                  %725 = vector.fma %724, %722, %714 : vector<8xf32>
                  %726 = memref.load %buffer0[%720] : memref<?xf32>
                  %727 = vector.broadcast %726 : f32 to vector<8xf32>
                  %728 = vector.fma %727, %722, %717 : vector<8xf32>
                  scf.yield %725, %728 : vector<8xf32>, vector<8xf32>
                }
                %729 = arith.muli %658, %33 : index
                %730 = arith.addi %729, %35 : index
                vector.store %677#0, %buffer2[%730] : memref<?xf32>, vector<8xf32>
                %731 = arith.muli %669, %33 : index
                %732 = arith.addi %731, %35 : index
                vector.store %677#1, %buffer2[%732] : memref<?xf32>, vector<8xf32>
              }
              else {
              }
              %733 = arith.addi %47, %335 : index
            }
          }
        }
        return
      }
    }
  }

  // batch_matmul 2x?x48xf32 2x48x16xf32, as packed
  util.func private @rewrite_1(%lhs: tensor<2x?x48xf32>, %rhs: tensor<48x16xf32>) -> tensor<2x?x16xf32> {
    %result = flow.dispatch @rewrite_1_panels_48x16::@rewrite_1_panels_48x16(%rhs) : (tensor<48x16xf32>) -> (tensor<1x2x48x8xf32>) loc("tilegauge.rewrite:rewrite_1")
    %size = arith.constant 2 : index
    %size_2 = arith.constant 23 : index
    %size_3 = arith.constant 1 : index
    %size_4 = tensor.dim %lhs, %size_3 : tensor<2x?x48xf32>
    %size_5 = arith.muli %size, %size_4 : index
    %size_6 = arith.addi %size_2, %size_5 : index
    %size_7 = arith.constant 24 : index
    %size_8 = arith.divsi %size_6, %size_7 : index
    %size_9 = arith.muli %size, %size_8 : index
    %result_2 = flow.dispatch @rewrite_1_packed_Dx16x48::@rewrite_1_packed_Dx16x48[%size_9](%lhs, %result, %size_4) : (tensor<2x?x48xf32>{%size_4}, tensor<1x2x48x8xf32>, index) -> (tensor<2x?x16xf32>{%size_4}) loc("tilegauge.rewrite:rewrite_1")
    util.return %result_2 : tensor<2x?x16xf32>
  }

  transform.named_sequence @__transform_main(%module: !transform.any_op {transform.consumed}) {
    %0 = transform.apply_registered_pass "resolve-ranked-shaped-type-result-dims" to %module : (!transform.any_op) -> !transform.any_op
    %1 = transform.apply_registered_pass "canonicalize" to %0 : (!transform.any_op) -> !transform.any_op
    %2 = transform.structured.match ops{["linalg.generic"]} filter_result_type = tensor<2x?x48xf32> in %1 : (!transform.any_op) -> !transform.any_op
    // rewrite_0
    transform.foreach %2 : !transform.any_op {
    ^bb0(%op4: !transform.any_op):
      transform.sequence %op4 : !transform.any_op failures(suppress) {
      ^bb0(%op6: !transform.any_op):
        transform.sequence %op6 : !transform.any_op failures(propagate) {
        ^bb0(%op8: !transform.any_op):
          %10 = transform.structured.match ops{["linalg.generic"]} attributes {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>} filter_operand_types = [tensor<2x?x48xf32>, tensor<2x?x48xf32>] in %op8 : (!transform.any_op) -> !transform.any_op
          %11 = transform.num_associations %10 : (!transform.any_op) -> !transform.param<i64>
          %12 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %11, %12 : !transform.param<i64>
          %14 = transform.structured.match ops{["linalg.yield"]} in %op8 : (!transform.any_op) -> !transform.any_op
          %15 = transform.num_associations %14 : (!transform.any_op) -> !transform.param<i64>
          %16 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %15, %16 : !transform.param<i64>
          %18 = transform.get_producer_of_operand %14[0] : (!transform.any_op) -> !transform.any_op
          %ins0, %outs0 = transform.iree.match.cast_compatible_dag_from_root %18 { ^bb0(%x0: f32): %v1 = "arith.constant"() {value = 0.000000e+00 : f32} : () -> (f32) %v2 = "arith.cmpf"(%x0, %v1) {fastmath = #arith.fastmath<none>, predicate = 9 : i64} : (f32, f32) -> (i1) %v3 = "arith.select"(%v2, %x0, %v1) {} : (i1, f32, f32) -> (f32) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %20 = transform.get_producer_of_operand %op8[0] : (!transform.any_op) -> !transform.any_op
          %ins1, %outs1 = transform.iree.match.cast_compatible_dag_from_root %20 { ^bb0(%x0: tensor<2x?x32xf32>, %x1: tensor<2x32x48xf32>, %x2: tensor<2x?x48xf32>): %y:1 = "linalg.batch_matmul"(%x0, %x1, %x2) ({ ^bb0(%e0: f32, %e1: f32, %e2: f32): %v3 = "arith.mulf"(%e0, %e1) {fastmath = #arith.fastmath<none>} : (f32, f32) -> (f32) %v4 = "arith.addf"(%e2, %v3) {fastmath = #arith.fastmath<none>} : (f32, f32) -> (f32) "linalg.yield"(%v4) {} : (f32) -> () }) {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], operandSegmentSizes = array<i32: 2, 1>} : (tensor<2x?x32xf32>, tensor<2x32x48xf32>, tensor<2x?x48xf32>) -> (tensor<2x?x48xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %22 = transform.get_consumers_of_result %20[0] : (!transform.any_op) -> !transform.any_op
          %23 = transform.num_associations %22 : (!transform.any_op) -> !transform.param<i64>
          %24 = transform.param.constant 1 : i64 -> !transform.param<i64>
          transform.match.param.cmpi eq %23, %24 : !transform.param<i64>
          %26 = transform.get_producer_of_operand %20[1] : (!transform.any_op) -> !transform.any_op
          %27 = transform.get_producer_of_operand %20[2] : (!transform.any_op) -> !transform.any_op
          %ins2, %outs2 = transform.iree.match.cast_compatible_dag_from_root %26 { ^bb0(%x0: tensor<32x48xf32>, %x1: tensor<2x32x48xf32>): %y:1 = "linalg.generic"(%x0, %x1) ({ ^bb0(%e0: f32, %e1: f32): "linalg.yield"(%e0) {} : (f32) -> () }) {indexing_maps = [affine_map<(d0, d1, d2) -> (d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>} : (tensor<32x48xf32>, tensor<2x32x48xf32>) -> (tensor<2x32x48xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %ins3, %outs3 = transform.iree.match.cast_compatible_dag_from_root %27 { ^bb0(%x0: f32, %x1: tensor<2x?x48xf32>): %y:1 = "linalg.fill"(%x0, %x1) ({ ^bb0(%e0: f32, %e1: f32): "linalg.yield"(%e0) {} : (f32) -> () }) {operandSegmentSizes = array<i32: 1, 1>} : (f32, tensor<2x?x48xf32>) -> (tensor<2x?x48xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %30 = transform.get_producer_of_operand %27[0] : (!transform.any_op) -> !transform.any_op
          %ins4, %outs4 = transform.iree.match.cast_compatible_dag_from_root %30 { ^bb0(): %y:1 = "arith.constant"() {value = 0.000000e+00 : f32} : () -> (f32) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %32 = transform.get_producer_of_operand %26[0] : (!transform.any_op) -> !transform.any_op
          transform.match.operation_name %32 ["arith.constant"] : !transform.any_op
          %34 = transform.get_operand %20[0] : (!transform.any_op) -> !transform.any_value
          %35 = transform.get_operand %26[0] : (!transform.any_op) -> !transform.any_value
          %36 = transform.merge_handles %34, %35 : !transform.any_value
          %37 = transform.get_result %op8[0] : (!transform.any_op) -> !transform.any_value
          %38 = transform.util.get_nearest_symbol_table %op8 : (!transform.any_op) -> !transform.any_op
          %39 = transform.util.import_symbol @rewrite_0_panels_32x48 into %38 if undefined : (!transform.any_op) -> !transform.any_op
          %40 = transform.util.import_symbol @rewrite_0_packed_Dx48x32 into %38 if undefined : (!transform.any_op) -> !transform.any_op
          %41 = transform.util.import_symbol @rewrite_0 into %38 if undefined : (!transform.any_op) -> !transform.any_op
          %42 = transform.util.cast_and_call %41(%36) -> %37 after %op8 : (!transform.any_op, !transform.any_value, !transform.any_value, !transform.any_op) -> !transform.any_op
        }
      }
    }
    %46 = transform.structured.match ops{["util.func"]} in %1 : (!transform.any_op) -> !transform.any_op
    transform.apply_dce to %46 : !transform.any_op
    %48 = transform.structured.match ops{["linalg.batch_matmul"]} filter_result_type = tensor<2x?x16xf32> in %1 : (!transform.any_op) -> !transform.any_op
    // rewrite_1
    transform.foreach %48 : !transform.any_op {
    ^bb0(%op50: !transform.any_op):
      transform.sequence %op50 : !transform.any_op failures(suppress) {
      ^bb0(%op52: !transform.any_op):
        transform.sequence %op52 : !transform.any_op failures(propagate) {
        ^bb0(%op54: !transform.any_op):
          %ins0, %outs0 = transform.iree.match.cast_compatible_dag_from_root %op54 { ^bb0(%x0: tensor<2x?x48xf32>, %x1: tensor<2x48x16xf32>, %x2: tensor<2x?x16xf32>): %y:1 = "linalg.batch_matmul"(%x0, %x1, %x2) ({ ^bb0(%e0: f32, %e1: f32, %e2: f32): %v3 = "arith.mulf"(%e0, %e1) {fastmath = #arith.fastmath<none>} : (f32, f32) -> (f32) %v4 = "arith.addf"(%e2, %v3) {fastmath = #arith.fastmath<none>} : (f32, f32) -> (f32) "linalg.yield"(%v4) {} : (f32) -> () }) {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>], operandSegmentSizes = array<i32: 2, 1>} : (tensor<2x?x48xf32>, tensor<2x48x16xf32>, tensor<2x?x16xf32>) -> (tensor<2x?x16xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %57 = transform.get_producer_of_operand %op54[1] : (!transform.any_op) -> !transform.any_op
          %58 = transform.get_producer_of_operand %op54[2] : (!transform.any_op) -> !transform.any_op
          %ins1, %outs1 = transform.iree.match.cast_compatible_dag_from_root %57 { ^bb0(%x0: tensor<48x16xf32>, %x1: tensor<2x48x16xf32>): %y:1 = "linalg.generic"(%x0, %x1) ({ ^bb0(%e0: f32, %e1: f32): "linalg.yield"(%e0) {} : (f32) -> () }) {indexing_maps = [affine_map<(d0, d1, d2) -> (d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>} : (tensor<48x16xf32>, tensor<2x48x16xf32>) -> (tensor<2x48x16xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %ins2, %outs2 = transform.iree.match.cast_compatible_dag_from_root %58 { ^bb0(%x0: f32, %x1: tensor<2x?x16xf32>): %y:1 = "linalg.fill"(%x0, %x1) ({ ^bb0(%e0: f32, %e1: f32): "linalg.yield"(%e0) {} : (f32) -> () }) {operandSegmentSizes = array<i32: 1, 1>} : (f32, tensor<2x?x16xf32>) -> (tensor<2x?x16xf32>) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %61 = transform.get_producer_of_operand %58[0] : (!transform.any_op) -> !transform.any_op
          %ins3, %outs3 = transform.iree.match.cast_compatible_dag_from_root %61 { ^bb0(): %y:1 = "arith.constant"() {value = 0.000000e+00 : f32} : () -> (f32) } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
          %63 = transform.get_producer_of_operand %57[0] : (!transform.any_op) -> !transform.any_op
          transform.match.operation_name %63 ["arith.constant"] : !transform.any_op
          %65 = transform.get_operand %op54[0] : (!transform.any_op) -> !transform.any_value
          %66 = transform.get_operand %57[0] : (!transform.any_op) -> !transform.any_value
          %67 = transform.merge_handles %65, %66 : !transform.any_value
          %68 = transform.get_result %op54[0] : (!transform.any_op) -> !transform.any_value
          %69 = transform.util.get_nearest_symbol_table %op54 : (!transform.any_op) -> !transform.any_op
          %70 = transform.util.import_symbol @rewrite_1_panels_48x16 into %69 if undefined : (!transform.any_op) -> !transform.any_op
          %71 = transform.util.import_symbol @rewrite_1_packed_Dx16x48 into %69 if undefined : (!transform.any_op) -> !transform.any_op
          %72 = transform.util.import_symbol @rewrite_1 into %69 if undefined : (!transform.any_op) -> !transform.any_op
          %73 = transform.util.cast_and_call %72(%67) -> %68 after %op54 : (!transform.any_op, !transform.any_value, !transform.any_value, !transform.any_op) -> !transform.any_op
        }
      }
    }
    %77 = transform.structured.match ops{["util.func"]} in %1 : (!transform.any_op) -> !transform.any_op
    transform.apply_dce to %77 : !transform.any_op
    %79 = transform.apply_registered_pass "inline" to %1 : (!transform.any_op) -> !transform.any_op
    %80 = transform.apply_registered_pass "resolve-ranked-shaped-type-result-dims" to %79 : (!transform.any_op) -> !transform.any_op
    %81 = transform.apply_registered_pass "canonicalize" to %80 : (!transform.any_op) -> !transform.any_op
    %82 = transform.apply_registered_pass "cse" to %81 : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}
