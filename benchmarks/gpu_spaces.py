"""How many configurations, drawn at random from a GPU's space, compile and show in the generated code.

python benchmarks/gpu_spaces.py cuda
python benchmarks/gpu_spaces.py vulkan --arch host --verify
"""

import argparse
import random
from collections import Counter
from dataclasses import replace

from tilegauge import Conv2d, Matmul
from tilegauge.compiler.build import Binary
from tilegauge.core.settings import Settings
from tilegauge.targets.gpu.space import GpuSpace
from tilegauge.tuning.session import open_session

MIXED = {"dtype": "f16", "result_dtype": "f32"}
LARGE = [
    Matmul(m=3456, n=1024, k=2048, dtype="f16"),
    Matmul(m=1024, n=512, k=512),
    Matmul(m=197, n=1000, k=300, trans_b=1, epilogue="bias+gelu", **MIXED),
    Matmul(batch=16, m=512, n=64, k=512, dtype="bf16", result_dtype="f32"),
    Matmul(m=128, n=128, k=12288, trans_a=1, dtype="i8"),
    Conv2d(in_h=56, in_c=64, out_c=64, kernel_h=3, pad_h=1, epilogue="bias+relu", **MIXED),
    Conv2d(batch=4, in_h=28, in_c=128, out_c=256, kernel_h=3, stride_h=2, pad_h=1, layout="nchw", dtype="f16"),
    Conv2d(in_h=56, in_c=96, out_c=96, groups=96, kernel_h=3, pad_h=1),
    Conv2d(batch=2, in_h=14, in_c=128, out_c=128, groups=4, kernel_h=3, pad_h=1, **MIXED),
    Matmul(m=1, n=4096, k=1024, **MIXED),
]
# For a software driver, which has to run each of them.
SMALL = [
    Matmul(m=64, n=128, k=256),
    Matmul(m=67, n=50, k=33, trans_b=1, epilogue="bias+gelu"),
    Matmul(batch=3, m=32, n=64, k=128, trans_a=1, **MIXED),
    Matmul(m=64, n=64, k=128, dtype="i8", epilogue="relu"),
    Conv2d(in_h=14, in_c=16, out_c=32, kernel_h=3, pad_h=1, epilogue="bias+relu"),
    Conv2d(batch=2, in_h=16, in_c=8, out_c=16, kernel_h=3, stride_h=2, pad_h=1, layout="nchw"),
    Conv2d(in_h=14, in_c=32, out_c=32, groups=32, kernel_h=3, pad_h=1),
    Conv2d(batch=2, in_h=8, in_c=32, out_c=32, groups=2, kernel_h=3, dtype="f16"),
    Matmul(m=1, n=256, k=256),
]


def sample(space, count, rng):
    """A family, and then each knob, uniformly. What the space prunes is drawn again."""
    found = {}
    for _ in range(2000 * count if space.families else 0):
        family = rng.choice(space.families)
        for _ in range(50):
            config = replace(family, **{knob: rng.choice(values) for knob, values in space.choices(family).items()})
            if not space.tiling(config).misfit():
                found[config] = None
                break
        if len(found) == count:
            break
    return list(found)


def shows_in_code(tiling, binary):
    """For Vulkan, the compile itself has checked the configured kernel."""
    return not binary.kernels or any(
        kernel.workgroup_threads == tiling.threads
        and bool(kernel.matrix_instructions) == bool(tiling.instruction)
        and bool(kernel.shared_bytes) == bool(tiling.shared_bytes)
        for kernel in binary.kernels
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=("cuda", "rocm", "vulkan"))
    parser.add_argument("--arch")
    parser.add_argument("--verify", action="store_true", help="run each on the device, on small problems")
    parser.add_argument("--count", type=int, default=16, help="for each problem")
    parser.add_argument("--only", type=int, nargs="+", help="positions in the list of problems")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    total = Counter()
    with open_session(Settings(target=args.target, arch=args.arch), runs=args.verify) as session:
        for position, problem in enumerate(SMALL if args.verify else LARGE):
            if args.only and position not in args.only:
                continue
            scenario = problem.scenario()
            space, verifier = GpuSpace(session.target, scenario.program), None
            builds = {config: space.build(config) for config in sample(space, args.count, random.Random(args.seed))}
            compiled, counts = session.compiler.compile(list(builds.values()), 40), Counter()
            for config, build in builds.items():
                binary, outcome = compiled[build], ("ok", "")
                if not isinstance(binary, Binary):
                    outcome = binary.status, binary.reason
                elif not shows_in_code(space.tiling(config), binary):
                    outcome = "other code", f"{binary.kernels}"
                elif args.verify:
                    verifier = verifier or session.executor.verifier(scenario)
                    verdict = verifier.judge(build, binary, 20)
                    outcome = verdict.status, verdict.reason
                counts[outcome[0]] += 1
                if outcome[0] != "ok":
                    print(f"  {config}: {': '.join(outcome)}")
            print(f"{problem.name}: {dict(counts)}", flush=True)
            total += counts
    print(f"{session.target.name}: {total['ok']} of {total.total()} ok; {dict(total)}")


if __name__ == "__main__":
    main()
